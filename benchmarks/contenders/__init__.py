"""What each contender prepares and times. A module is imported only in its own process."""
