//! Scale-down, deletions, growth and recycling, by worked example.

mod deletions;
mod growth;
mod recycling;
mod scale_down;
