"""What a watched program does, as events. One sampler decides how much of it is recorded."""
