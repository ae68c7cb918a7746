"""The process that runs items: fixtures' values, the time-out and the channel to the controller."""
