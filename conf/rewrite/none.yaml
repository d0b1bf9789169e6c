# Run the script's arithmetic as it is written.
{}
