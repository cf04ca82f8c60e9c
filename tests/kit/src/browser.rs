//! Headless Chromium, driven through chromedriver. It can reach nothing but 127.0.0.1.

use std::io::Read;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::environment::skip;
use crate::fleet::items;
use crate::http::Connection;
use crate::ports::Ports;
use crate::run::Running;
use crate::wait::eventually;

/// WebDriver's codes for keys.
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";

const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
const FLAGS: &[&str] = &[
    "--headless",
    // Its sandbox does not start as root, and it is shown only the tests' own pages.
    "--no-sandbox",
    "--disable-gpu",
    // With no GPU, an animation would keep a core busy.
    "--force-prefers-reduced-motion",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-breakpad",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1400,1000",
];

pub struct Browser {
    address: SocketAddr,
    session: String,
    _driver: Running,
    _home: TempDir,
    _ports: Ports,
}

impl Browser {
    /// `None`, with the test skipped by name, if Chromium is not installed.
    pub fn start() -> Option<Self> {
        if Command::new("chromedriver").arg("--version").output().is_err() {
            skip("Debian's chromium and chromium-driver");
            return None;
        }
        let (ports, home) = (Ports::claim(), TempDir::new().unwrap());
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={}", ports.first));
        command.env("HOME", home.path()).env("TMPDIR", home.path());
        let mut browser = Self {
            address: ([127, 0, 0, 1], ports.first).into(),
            session: String::new(),
            _driver: Running::start(command),
            _home: home,
            _ports: ports,
        };
        eventually("chromedriver listens", || crate::http::connect(browser.address));
        let wanted = json!({ "capabilities": { "alwaysMatch": {
            "acceptInsecureCerts": true,
            "goog:loggingPrefs": { "browser": "SEVERE" },
            "goog:chromeOptions": { "args": FLAGS },
        }}});
        let session = browser.post("", wanted).unwrap();
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        Some(browser)
    }

    fn send(&self, method: &str, path: &str, body: &str) -> Result<Value, String> {
        let exchange = || {
            let mut connection = Connection::open(self.address)?;
            let path = format!("/session{}{path}", self.session);
            let head = connection.request(method, "127.0.0.1", &path, body)?;
            // chromedriver writes no space after a header's colon, so its body is still unread.
            let length = head.head.lines().find_map(|line| line.strip_prefix("Content-Length:"));
            let mut body = head.body;
            let unread = length.and_then(|length| length.parse().ok()).unwrap_or(0);
            connection.0.take(unread).read_to_string(&mut body)?;
            std::io::Result::Ok((head.status, serde_json::from_str::<Value>(&body)?))
        };
        match exchange().map_err(|error| error.to_string())? {
            (200, mut answer) => Ok(answer["value"].take()),
            (_, answer) => Err(answer["value"]["message"].to_string()),
        }
    }

    fn post(&self, path: &str, body: Value) -> Result<Value, String> {
        self.send("POST", path, &body.to_string())
    }

    #[track_caller]
    pub fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url })).unwrap();
    }

    /// Runs the body of a function, which finds `argument` in `arguments[0]`.
    #[track_caller]
    pub fn run(&self, script: &str, argument: impl Into<Value>) -> Value {
        self.post("/execute/sync", json!({ "script": script, "args": [argument.into()] })).unwrap()
    }

    /// The text of each element that matches.
    #[track_caller]
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)";
        items(&self.run(script, selector))
            .iter()
            .map(|text| text.as_str().unwrap().into())
            .collect()
    }

    /// Waits until an element that matches has this in its text.
    #[track_caller]
    pub fn sees(&self, selector: &str, text: &str) {
        eventually(&format!("{selector} shows {text:?}"), || {
            let found = self.texts(selector).iter().any(|shown| shown.contains(text));
            found.then_some(()).ok_or_else(|| (self.texts("body"), self.errors()))
        });
    }

    #[track_caller]
    fn act(&self, selector: &str, text: &str, actions: &[(&str, Value)]) {
        let script =
            "const [selector, text] = arguments[0]; return [...document.querySelectorAll(selector)]
            .find(element => element.textContent.includes(text))";
        eventually(&format!("{selector} with {text:?} can be used"), || {
            let element = self.run(script, [selector, text]);
            let id = element[ELEMENT].as_str().ok_or_else(|| self.texts("body").concat())?;
            actions.iter().try_for_each(|(action, body)| {
                self.post(&format!("/element/{id}/{action}"), body.clone()).map(drop)
            })
        });
    }

    /// The first that matches and has this in its text, once there is one.
    #[track_caller]
    pub fn click(&self, selector: &str, text: &str) {
        self.act(selector, text, &[("click", json!({}))]);
    }

    /// Types over what the field holds.
    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        self.act(selector, "", &[("clear", json!({})), ("value", json!({ "text": text }))]);
    }

    #[track_caller]
    pub fn choose_file(&self, file: &Path) {
        self.act("input[type=file]", "", &[("value", json!({ "text": file }))]);
    }

    /// To whatever has the focus.
    #[track_caller]
    pub fn press(&self, keys: &str) {
        let stroke = |key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        let strokes: Vec<_> = keys.chars().flat_map(stroke).collect();
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": strokes });
        self.post("/actions", json!({ "actions": [keyboard] })).unwrap();
    }

    #[track_caller]
    pub fn set_width(&self, width: u32) {
        let size =
            json!({ "width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false });
        let command = json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": size });
        self.post("/goog/cdp/execute", command).unwrap();
    }

    /// Exceptions and breaches of the security policy since the last call; not refused requests.
    #[track_caller]
    pub fn errors(&self) -> Vec<String> {
        self.log(|source| source != "network")
    }

    /// Why each request has failed, since the last call of this or of `errors`.
    #[track_caller]
    pub fn failed_requests(&self) -> Vec<String> {
        self.log(|source| source == "network")
    }

    #[track_caller]
    fn log(&self, is_wanted: impl Fn(&Value) -> bool) -> Vec<String> {
        let log = self.post("/se/log", json!({ "type": "browser" })).unwrap();
        let entries = items(&log).iter().filter(|entry| is_wanted(&entry["source"]));
        entries.map(|entry| entry["message"].to_string()).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.send("DELETE", "", "");
    }
}
