//! Placement and movement plans.

mod abilities;
mod assignment;
mod examples;
mod properties;
