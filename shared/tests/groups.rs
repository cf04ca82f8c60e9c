//! The `[group.NAME]` table.

use shared::fleet_file::{self, FileError, FleetFile, NoAttachments};

fn read(text: &str) -> Result<FleetFile, FileError> {
    fleet_file::read("fleet.toml", text.as_bytes(), &Default::default(), &mut NoAttachments)
}

#[test]
fn a_table_survives_its_json_and_takes_defaults_from_its_other_keys() {
    let file = read("[group.dev]\nmax = 10\nscale_down = { below = \"33.3%\", after = \"1m\" }\nrecycle = { older_than = \"30d\", surge = \"10%\", window = \" *  1-4 * * TUE\" }").unwrap();
    assert_eq!(
        serde_json::from_str::<FleetFile>(&serde_json::to_string(&file).unwrap()).unwrap(),
        file
    );
    let (spec, rule) = (&file.groups["dev"], file.groups["dev"].scale_down.unwrap());
    assert_eq!((spec.min, rule.below.0, rule.cool_down.to_string()), (1, 333_000, "1m".into()));
    assert_eq!(spec.reboot.window.as_ref().unwrap().pattern.as_str(), "* 1-4 * * TUE");
}

#[test]
fn what_could_never_work_is_refused_at_its_line() {
    for (line, message) in [
        ("recycle.window = \"* 25 * * *\"", "is not a window"),
        ("recycle.window = \"* * * *\"", "give five fields"),
        ("recycle.window = \"0 * * * * *\"", "give five fields"),
        ("recycle.window = \"@daily\"", "give five fields"),
        ("recycle.window = \"* * 30 feb *\"", "would never open"),
        ("recycle.window = \"*/0 * * * *\"", "is not a window"),
        ("recycle.window = \"* 22-2 * * *\"", "is not a window"),
        ("reboot.window = \"* * * * dié\"", "ASCII"),
        ("recycle = { window = \"* * * * *\", timezone = \"Mars/Olympus\" }", "is not a time zone"),
        ("recycle.timezone = \"UTC\"", "needs a `window`"),
        ("recycle = { surge = 0, unavailable = 0 }", "no node could ever be replaced"),
        ("recycle = { surge = \"0%\" }", "no node could ever be replaced"),
        ("recycle = { surge = 0, unavailable = \"10%\" }\nmax = 9", "in a group of at most 9"),
        ("recycle.surge = \"lots\"", "is not a number of nodes"),
        ("recycle.surge = \"101%\"", "is not a number of nodes"),
        ("recycle.jitter = \"1h\"", "needs `older_than`"),
        ("recycle = { older_than = \"5m\", grace = \"5m\" }", "too old at once"),
        ("max = 2\nmin = 3", "below `min`"),
        ("removals = 0", "no node could ever be removed"),
        ("scale_down.below = 50", "is not a share"),
        ("scale_down.below = nan", "is not a share"),
        ("scale_down.headroom = 1", "no node could ever be removed"),
        ("scale_down = true", "expected a table"),
        ("scale_down.afer = \"1m\"", "`after`"),
        ("reboot.command = \"apt upgrade\"", "expected a list"),
        ("provider = \"aws\"", "coordinator's settings"),
    ] {
        let error = read(&format!("[group.dev]\n{line}")).expect_err(line);
        assert!(error.message.contains(message) && error.line == Some(2), "{line}: {error}");
    }
    assert!(
        read("[fleet]\nremovals.draining = 0")
            .unwrap_err()
            .message
            .contains("no node could ever be removed")
    );
}
