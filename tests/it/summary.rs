//! A conversation's summary says what its calls did, and what is still open.
