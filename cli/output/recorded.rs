//! The text of each recorded plan. The binary itself shows a plan only with a coordinator at hand.

use std::fs;

use expect_test::expect_file;
use shared::api::plan::Plan;

#[test]
fn plans_read_as_recorded() {
    let folder = fs::canonicalize("tests/recorded/plans").unwrap();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_some_and(|it| it == "json") {
            let plan = Plan::verified(&fs::read_to_string(&path).unwrap()).unwrap();
            // Colours depend on whether the tests run in a terminal.
            let shown =
                format!("{}\n\n{}", super::plan::describe(&plan), super::plan::blockers(&plan));
            let text = format!("{}\n", console::strip_ansi_codes(shown.trim_end()));
            expect_file![path.with_extension("txt")].assert_eq(&text);
        }
    }
}
