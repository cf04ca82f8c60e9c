//! The playground, built as `make playground` builds it, in headless Chromium.

use std::collections::BTreeSet;
use std::process::Command;

use kit::browser::Browser;
use kit::{Ports, Running, eventually, items};

use crate::dashboard::{HTML, assert_fits_window, assert_no_markup};
use crate::{run, scratch, text};

#[test]
fn it_answers_as_the_command_line_does_and_keeps_html_as_text() {
    let Some(browser) = Browser::start() else { return };
    let (scratch, ports) = (scratch(), Ports::claim());
    let script = kit::repository().join("scripts/build-playground");
    let built = Command::new(script).arg(scratch.path("site")).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let mut server = Command::new("python3");
    server.args(["-m", "http.server", "--bind", "127.0.0.1", &ports.first.to_string()]);
    server.current_dir(scratch.path(""));
    let _server = Running::start(server);
    eventually("it is served", || kit::http::connect(([127, 0, 0, 1], ports.first).into()));
    browser.open(&format!("http://127.0.0.1:{}/site/", ports.first));
    let shows = |selector: &str, text: &str| {
        browser.sees(&format!("#outcome[aria-busy=false] {selector}"), text);
    };
    shows(".code .good", "backend");

    let mut verdicts = BTreeSet::new();
    for example in browser.texts("#example option") {
        browser.click("#example option", &example);
        for name in ["old", "new"] {
            let file = browser.run("return document.forms[0][arguments[0]].value", name);
            scratch.write(&format!("{name}.toml"), text(&file));
        }
        for version in ["2.6", "3.4"] {
            browser.click("[name=haproxy_version] option", version);
            let diff = format!("diff old.toml new.toml --haproxy-version {version}");
            let document = run(&scratch, &format!("{diff} --json")).ok().json();
            shows(".badge", &text(&document["verdict"]).replace('_', " "));
            let printed = run(&scratch, &diff).ok().stdout;
            let printed: Vec<_> = printed.lines().skip(1).map(str::trim).collect();
            assert_eq!(browser.texts(".reasons li, .op"), printed, "{example} on {version}");
            assert_eq!(browser.texts(".op").len(), items(&document["ops"]).len());
            verdicts.insert(text(&document["verdict"]).to_owned());
        }
    }
    assert_eq!(Vec::from_iter(verdicts), ["reload", "runtime"]);

    let file = |more: &str| {
        format!("[service.web]\nartifact = 'x'\ncommand = ['./x']\nroute = 'a.test'\n{more}")
    };
    browser.fill("[name=new]", &file("replicaz = 2"));
    shows(".notice", "new.toml:5:1");
    browser.fill("[name=new]", &file(&format!("'{HTML}' = 1")));
    shows(".notice pre", HTML);
    assert_no_markup(&browser);
    browser.fill("[name=new]", &file(&format!("snippet = '# ${{var.note}} {HTML}'")));
    shows(".notice", "note");
    browser.fill("[name=vars]", "note=hello");
    shows(".badge", "reload");
    browser.click(".tab:has(.mark)", "backends");
    shows(".code .good", &format!("# hello {HTML}"));
    assert_no_markup(&browser);
    browser.set_width(360);
    assert_fits_window(&browser);
}
