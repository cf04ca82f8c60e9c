//! What the product says today, kept as files so that a change to it shows in review. After a change
//! that is meant, `UPDATE_EXPECT=1` records again.
//!
//! | Folder | Recorded by |
//! |---|---|
//! | `schemas` | This test |
//! | `plans/*.json` | `tests/simulation/plans.rs`, partly from the files in `fleets` |
//! | `plans/*.txt` | `cli/output/recorded.rs`, from the JSON, which must therefore be recorded first |
//! | `seeds` | `tests/simulation/seeds.rs` |

use std::fs;
use std::process::Command;

use expect_test::expect_file;
use shared::api::plan::{Mode, Plan};

#[test]
fn the_schemas_are_as_recorded() {
    for subject in ["coordinator", "agent", "fleet-file"] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tidewall"));
        let output = command.args(["schema", subject]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        expect_file![format!("schemas/{subject}.json")]
            .assert_eq(&String::from_utf8(output.stdout).unwrap());
    }
}

fn recording_of(mode: Mode) -> &'static str {
    match mode {
        Mode::Apply => "apply",
        Mode::Scale => "scale",
        Mode::Restart => "restart",
        Mode::Remove => "remove",
        Mode::DrainProxy => "drain-proxy",
        Mode::ReturnProxy => "return-proxy",
        Mode::UpgradeProxies => "upgrade-proxies",
        Mode::Upgrade => "upgrade",
        Mode::Cordon => "cordon",
        Mode::Uncordon => "uncordon",
        Mode::Drain => "drain",
        Mode::Rebalance => "rebalance",
        Mode::Label => "label",
        Mode::RemoveNodes => "remove-nodes",
        Mode::PurgeVolumes => "purge-volumes",
        Mode::RenameVolume => "rename-volume",
        Mode::AttachVolume => "attach-volume",
        Mode::EnableMesh => "enable-mesh",
        Mode::EnableFirewall => "enable-firewall",
        Mode::Recycle => "recycle",
        Mode::Reboot => "reboot",
        Mode::Protect => "protect",
        Mode::Unprotect => "unprotect",
        Mode::Rollback => "rollback",
        Mode::SetSecret => "set-secret",
        Mode::RemoveSecret => "remove-secret",
        Mode::RollbackSecret => "rollback-secret",
        Mode::Migrate => "migrate",
        Mode::Restore => "restore",
        Mode::RotateCa => "rotate-ca",
        Mode::Promote => "promote",
    }
}

#[test]
fn every_mode_has_a_recorded_plan_that_changes_something() {
    // The schema is derived, so unlike a list here it cannot leave one out.
    let modes = coordinator::openapi()["components"]["schemas"]["Mode"]["enum"].take();
    for mode in serde_json::from_value::<Vec<Mode>>(modes).unwrap() {
        let path = format!("tests/recorded/plans/{}.json", recording_of(mode));
        let plan = Plan::verified(&fs::read_to_string(&path).expect(&path)).unwrap();
        assert!(plan.mode == mode && plan.executable && !plan.changes_nothing(), "{path}");
    }
}
