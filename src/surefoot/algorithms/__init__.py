"""Update rules and the parts that they share."""
