"""Running a program under watch: the supervisor, and the hook that starts in each process."""
