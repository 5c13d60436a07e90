"""Tasks become episodes here: the policy takes turns with an environment, for any method."""
