//! Calls are refused once the store is deleted or emptied under a running gateway.
