//! The dashboard of a real fleet, in headless Chromium.

use std::os::unix::fs::PermissionsExt;

use kit::browser::{Browser, ENTER, ESCAPE, TAB};
use kit::http::Connection;
use kit::{DevFleet, Running, Signal, eventually, items, service};
use serde_json::json;

use crate::{begin, fleet, homes, run, stalling, text};

pub const HTML: &str = "<img src=x onerror=alert(1)><b id=x>&amp;</b></script>";

/// `tidewall dashboard`, and the link that it prints.
fn door(fleet: &DevFleet) -> (Running, String) {
    let door = fleet.spawn(&["dashboard", "--json"]);
    let document: serde_json::Value =
        eventually("it prints its link", || serde_json::from_str(&door.so_far().stdout));
    (door, text(&document["url"]).into())
}

#[track_caller]
fn visit(browser: &Browser, page: &str) {
    browser.run("location.hash = arguments[0]", format!("#/{page}"));
}

#[track_caller]
pub fn assert_no_markup(browser: &Browser) {
    assert_eq!(browser.texts("b, #x, img:not(.logo), body script"), [""; 0]);
    assert_eq!(browser.errors(), [""; 0]);
}

#[track_caller]
pub fn assert_fits_window(browser: &Browser) {
    let excess =
        "const page = document.documentElement; return page.scrollWidth - page.clientWidth";
    assert_eq!(browser.run(excess, ()), 0, "{:?}", browser.texts("h1"));
}

/// Each replica in one half of the picture, as "SERVICE/SLOT NODE".
fn pictured(browser: &Browser, side: &str) -> Vec<String> {
    let script = "return [...document.querySelectorAll(`.picture .${arguments[0]} .step`)]
        .map(step => `${step.textContent} ${step.closest('.box').firstChild.textContent}`).sort()";
    items(&browser.run(script, side)).iter().map(|step| text(step).into()).collect()
}

#[test]
fn a_token_shows_the_fleet_and_offers_only_what_its_role_may_do() {
    let Some(browser) = Browser::start() else { return };
    let fleet = fleet().nodes(2).start();
    let web = stalling(&fleet, "web", "v1", "replicas = 2\ncpu = 1");
    fleet.apply(&(web + &service("api", "v1", ""))).ok();
    let token = |flags: &str| run(&fleet, &format!("token create {flags}")).ok().stdout;
    let settings = std::fs::read_to_string(fleet.path("fleet/client.toml")).unwrap();
    let settings: toml::Table = settings.parse().unwrap();
    browser.open(&format!("https://{}/", settings["coordinator"].as_str().unwrap()));
    let sign_in = |token: &str| browser.fill("[name=token]", &format!("{}{ENTER}", token.trim()));

    let reader = token("--role read --name ann");
    sign_in(&format!("{}0", reader.trim()));
    browser.sees(".login .notice", "unknown, expired or revoked");
    sign_in(&reader);
    browser.sees(".heading", "converged");
    assert_eq!(browser.texts(".tile strong"), ["node-1", "node-2", "edge-1"]);
    for (slot, home) in (1..).zip(homes(&fleet, "web")) {
        browser.sees(&format!(".tile[href$={home}] .pill"), &format!("web/{slot}"));
        browser.sees(&format!(".tile[href$={home}] .meter"), "CPU25%");
    }
    browser.click("nav a", "Proxies");
    let proxy = &fleet.converged()["proxies"][0];
    browser.sees(".facts div", &format!("Reloads{}", proxy["reloads"]));
    browser.sees(".facts div", &format!("Worker PID{}", proxy["worker_pid"]));
    let render = text(&proxy["render"]).rsplit(':').next().unwrap();
    browser.sees(".facts div", &format!("Applied render{}", &render[..12]));
    browser.sees(".facts div", &format!("Worker holds{}", &render[..12]));

    // What begins elsewhere appears by itself.
    browser.click("nav a", "Overview");
    fleet.write("web.start", "");
    begin(&fleet, "restart web");
    browser.sees(".operation", "Waiting for web/1");
    assert_eq!(browser.texts("main .button"), [""; 0]);
    run(&fleet, "token revoke ann").ok();
    browser.sees(".login .notice", "revoked");
    assert!(!browser.texts("body").concat().contains("node-1"));

    sign_in(&token("--role deploy --name bob --service api"));
    browser.sees(".operation", "Restart web");
    assert_eq!(browser.texts(".operation button"), [""; 0]);
    visit(&browser, "plan?mode=drain&node=node-1");
    browser.sees(".notice", "may not run `node drain`");
    browser.click("nav a", "Services");
    browser.click("td a", "api");
    browser.click("a.button", "Scale");
    browser.fill("#count", &format!("3{ENTER}"));
    browser.sees(".badge", "2 to start");
    assert_eq!(browser.texts("#service option"), ["api"]);
    browser.click("button", "Approve");
    browser.sees(".heading", "succeeded");
    assert_eq!(fleet.replicas("api").len(), 3);
    browser.sees(".facts", "token bob");

    browser.click("[aria-label='Sign out']", "");
    browser.sees("h1", "Sign in");
    assert_eq!(browser.run("return sessionStorage.length + document.cookie.length", ()), 0);
    assert_eq!(browser.errors(), [""; 0]);
    std::fs::remove_file(fleet.path("web.start")).unwrap();
    fleet.converged();
}

#[test]
fn plans_are_drawn_approved_and_aborted() {
    let Some(browser) = Browser::start() else { return };
    let mut fleet = fleet().start();
    fleet.apply(&stalling(&fleet, "web", "v1", "replicas = 6")).ok();
    let (_door, link) = door(&fleet);
    browser.open(&link);
    let places = |fleet: &DevFleet| -> Vec<_> {
        (1..).zip(homes(fleet, "web")).map(|(slot, home)| format!("web/{slot} {home}")).collect()
    };

    // Replicas leave from, and land, where the picture said.
    let before = places(&fleet);
    browser.click(".tile", "node-1");
    browser.click("a.button", "Drain");
    browser.sees(".badge", "2 to move");
    browser.sees("p.muted", "For the fleet dev (");
    browser.sees(".fleet-name", "Fleet dev");
    let (from, to) = (pictured(&browser, "from"), pictured(&browser, "to"));
    assert_eq!(places(&fleet), before);
    browser.click("button", "Approve");
    browser.sees(".heading", "succeeded");
    let after = places(&fleet);
    let moved = before.into_iter().zip(after).filter(|(old, new)| old != new);
    assert_eq!(moved.unzip::<_, _, Vec<_>, Vec<_>>(), (from, to));
    assert!(!browser.run("return location.href", ()).to_string().contains("key="));

    run(&fleet, "node uncordon node-1 --yes").ok();
    browser.click("nav a", "Nodes");
    browser.click("a.button", "Rebalance");
    browser.sees(".picture .to", "node-1");

    // An abort asks first, and Escape declines.
    let pids = fleet.workload_pids();
    fleet.write("web.start", "");
    visit(&browser, "plan?mode=restart&service=web");
    browser.sees(".badge", "6 to replace");
    browser.click("button", "Approve");
    browser.click(".operation button", "Abort");
    browser.press(ESCAPE);
    browser.click(".operation button", "Pause");
    browser.sees(".operation .badge", "paused");
    browser.click(".operation button", "Abort");
    browser.press(&[TAB, ENTER].concat());
    fleet.status_once("it is aborted", |status| status["operations"][0]["state"] != "paused");
    std::fs::remove_file(fleet.path("web.start")).unwrap();
    browser.sees(".heading", "failed");
    browser.sees(".notice", "aborted");
    assert_eq!(fleet.workload_pids(), pids);

    // Saved plans: one that is no plan, one that was edited, one outgrown under review, one good.
    let open = |name: &str| {
        browser.click("nav a", "Plan");
        browser.choose_file(&fleet.path(name));
    };
    fleet.write("other.json", r#"{"plan_id": "x", "changes": 7}"#);
    open("other.json");
    browser.sees(".notice", "This is not a plan");
    run(&fleet, "scale web 2 --dry-run --out plan.json").ok();
    let saved = std::fs::read_to_string(fleet.path("plan.json")).unwrap();
    fleet.write("edited.json", saved.replace("\"stop\"", "\"start\""));
    open("edited.json");
    browser.sees(".notice", "edited after it was made");
    assert_eq!(browser.texts("button.primary"), [""; 0]);
    open("plan.json");
    browser.sees(".badge", "4 to stop");
    run(&fleet, "scale web 5 --yes").ok();
    browser.click("button", "Approve");
    browser.sees(".notice.bad", "again");
    assert_eq!(fleet.replicas("web").len(), 5);
    fleet.write("v2.toml", service("web", "v2", "replicas = 1"));
    run(&fleet, "plan v2.toml --out plan.json").ok();
    open("plan.json");
    browser.sees(".edits .good", "env.VERSION = \"v2\"");
    browser.click("button", "Approve");
    browser.sees(".heading", "succeeded");
    assert_eq!(fleet.get("web.test", "/").word(0), "v2");

    fleet.stop(Signal::SIGTERM);
    browser.sees(".notice.bad", "This is the fleet as it was at");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn names_and_log_lines_that_hold_html_stay_text() {
    let Some(browser) = Browser::start() else { return };
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", HTML, "")).ok();
    fleet.apply(&service("web", HTML, &format!("env.CRASH = \"{HTML}\""))).exits(1);
    let (_door, link) = door(&fleet);
    browser.open(&link);
    browser.sees(".tile", "web/1");
    let shows = |page: &str, selector: &str| {
        visit(&browser, page);
        browser.sees(selector, HTML);
        assert_no_markup(&browser);
    };
    shows("logs", ".log .text");
    shows("operations/2", ".notice .output");
    shows("operations/2", ".edits");
    let escaped: String = HTML.bytes().map(|byte| format!("%{byte:02x}")).collect();
    shows(&format!("nodes/{escaped}"), ".empty");

    // The coordinator refuses such names, so the page is told of them by the test.
    browser.run(include_str!("dashboard_large_fleet.js"), ());
    browser.run("pretend(100, arguments[0])", HTML);
    shows("overview", ".lines .named");
    shows("nodes", ".tile.small strong");
    shows(&format!("nodes/node-91{escaped}"), ".remark .output");
    shows("services", "td .named");
    shows(&format!("services/web{escaped}"), ".facts");
    shows("proxies", "h2 a");
    shows("proxies", "td");
    shows("plan?mode=restart&service=web", ".picture .box");

    // Nor would the browser let a mistake in a script through.
    let parse =
        "try { document.body.innerHTML = arguments[0] } catch (error) { return error.name }";
    assert_eq!(browser.run(parse, HTML), "TypeError");
}

#[test]
fn three_hundred_nodes_fit_a_narrow_window_and_can_be_reached_by_keyboard() {
    let Some(browser) = Browser::start() else { return };
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let (_door, link) = door(&fleet);
    browser.open(&link);
    browser.sees(".tile", "web/1");
    browser.run(&format!("{}pretend(300, '')", include_str!("dashboard_large_fleet.js")), ());
    browser.sees(".figure", "296of 300");
    assert_eq!(browser.texts(".cell").len(), 300);
    assert_eq!(browser.texts(".tile.bad strong"), ["node-91", "node-18"]);

    // The filter keeps its focus while the page is drawn anew around it.
    browser.click("nav a", "Nodes");
    browser.sees(".tile.small", "node-300");
    browser.press("/lost");
    assert_eq!(browser.texts(".tile strong"), ["node-18"]);
    browser.press(&[TAB, TAB, ENTER].concat());
    browser.sees("h1", "node-18");

    // A large plan of an unknown mode is summed up, and loses no step.
    visit(&browser, "plan?mode=restart&service=web");
    browser.sees("h2", "Reshuffle web");
    assert_eq!(browser.texts(".card:has(.picture) .badge"), ["300 to move", "1 hatch"]);
    browser.sees(".change .output", "rain");
    for side in [".from .total", ".to .total"] {
        let totals: Vec<u32> = browser.texts(side).iter().map(|n| n.parse().unwrap()).collect();
        assert!(totals.len() <= 10 && totals.iter().sum::<u32>() == 301, "{totals:?}");
    }

    browser.set_width(360);
    for (page, content) in [
        ("overview", ".cell"),
        ("nodes", ".tile"),
        ("nodes/node-91", "table"),
        ("services", "table"),
        ("proxies", ".facts"),
        ("operations", "table"),
        ("operations/1", ".picture"),
        ("events", ".events"),
        ("plan?mode=restart&service=web", ".picture"),
        ("logs/web", ".log"),
    ] {
        browser.run("document.querySelector('.page').classList.add('left')", ());
        visit(&browser, page);
        browser.sees(&format!(".page:not(.left) {content}"), "");
        assert_fits_window(&browser);
    }
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn the_local_relay_opens_only_to_its_key() {
    let fleet = fleet().nodes(1).proxies(0).start();
    let opener = fleet.write("bin/xdg-open", "#!/bin/sh\necho \"$1\" > opened\n");
    std::fs::set_permissions(opener, PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = fleet.command(&["dashboard"]);
    command.env("PATH", fleet.path("bin")).env("DISPLAY", "none");
    let door = Running::start(command);
    let opened = eventually("a browser is started", || {
        std::fs::read_to_string(fleet.path("opened"))
            .ok()
            .filter(|url| url.ends_with('\n'))
            .ok_or(())
    });
    let printed = door.so_far().stdout;
    let key = printed.split_once("#key=").unwrap().1.lines().next().unwrap();
    let (address, ticket) = opened.trim().trim_start_matches("http://").split_once('/').unwrap();
    let ask = |method: &str, path: &str, headers: &str| {
        let mut connection = Connection::open(address.parse().unwrap()).unwrap();
        connection.send(method, address, path, headers, "").unwrap();
        connection.receive().unwrap()
    };

    // The browser's command line, which others can read, lets in only the first who comes.
    assert!(!opened.contains(key));
    let redeem = |path: &str| ask("GET", path, "").header("location").unwrap().to_owned();
    let ticket = format!("/{ticket}");
    assert_eq!(redeem("/open/guess"), "/");
    assert_eq!([redeem(&ticket), redeem(&ticket)], [format!("/#key={key}"), "/".into()]);

    for headers in ["", "authorization: Bearer 0\r\n", &format!("cookie: key={key}\r\n")] {
        assert_eq!(ask("GET", "/v1/status", headers).status, 401);
        assert_eq!(ask("POST", "/v1/freeze", headers).status, 401);
    }
    for path in ["/ui/../v1/status", "/ui/..%2fv1%2fstatus", "/ui/none.js", "/metrics"] {
        assert_eq!(ask("GET", path, "").status, 404, "{path}");
    }
    assert_eq!(fleet.status()["frozen"], json!(false));
    let status = ask("GET", "/v1/status", &format!("authorization: Bearer {key}\r\n"));
    assert!(status.body.contains("node-1"), "{status:?}");
    assert_eq!(status.header("access-control-allow-origin"), None);
    let page = ask("GET", "/", "");
    assert!(page.header("content-security-policy").unwrap().contains("frame-ancestors 'none'"));

    kit::signal(door.pid(), Signal::SIGINT);
    door.wait().ok();
}
