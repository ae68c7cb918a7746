"""The spaces, arguments and checks that single and vector environments share belong here."""
