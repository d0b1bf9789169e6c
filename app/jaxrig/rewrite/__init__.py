"""Edit the function that a script differentiates: jaxpr, matches, jaxpr."""
