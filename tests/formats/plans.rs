//! Saved plans.

use std::collections::BTreeSet;
use std::fs;

use shared::api::plan::Plan;

use crate::whole::assert_whole;
use crate::{files_in, json_in, sample};

#[test]
fn a_saved_plan_of_each_mode_verifies_and_is_read_whole() {
    let mut modes = BTreeSet::new();
    for file in files_in(&sample("plans")) {
        let plan = Plan::verified(&fs::read_to_string(&file).unwrap()).unwrap();
        assert_whole(file.display(), &json_in(&file), &plan);
        modes.insert(plan.mode.to_string());
    }
    assert_eq!(modes.len(), 21, "{modes:?}");
}
