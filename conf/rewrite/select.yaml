# The loss picks its labels by a select, whose gradient needs no fp32 copy of the logits. It changes
# no number.
select: true
