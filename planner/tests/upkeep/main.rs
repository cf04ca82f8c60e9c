//! Scale-down, the actuator, growth and the reaper, by worked example.

mod actuator;
mod growth;
mod reaper;
mod scale_down;
