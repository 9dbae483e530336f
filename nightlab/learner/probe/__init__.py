"""The forgetting test: ways of reading something new, each judged by what it gains as well as what it loses."""
