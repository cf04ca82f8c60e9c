//! Placement and movement plans.

mod assignment;
mod examples;
mod properties;
