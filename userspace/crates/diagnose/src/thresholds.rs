//! Every threshold that a verdict, a culprit or a piece of advice depends on, with its reason.

// Who is to blame for a loss.

/// A party that holds this share of a resource has more than all the others together.
pub const MOST: f64 = 0.5;
