"""Has a teacher or a judge answer many conversations, and keeps what it said."""
