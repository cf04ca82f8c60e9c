//! Browsers refuse some ports, and a test that was given one would fail by chance.

use kit::browser::Browser;
use kit::network::Namespace;
use kit::origin::Origin;
use kit::{Ports, until};

/// In a namespace of its own, where no other test listens.
#[test]
fn the_browser_refuses_no_port_that_a_test_can_claim() {
    let Some(namespace) = Namespace::with_loopback() else { return };
    namespace.within(|| {
        let Some(browser) = Browser::start() else { return };
        let page = Origin::start("page", None);
        browser.open(&format!("http://{}/", page.address));
        // The last shows that a refusal is seen, and that the log has caught up.
        let ports: Vec<_> = Ports::ALL.chain([6000]).collect();
        let mut refused = Vec::new();
        let script = "return Promise.allSettled(arguments[0].map(port =>
            fetch(`http://127.0.0.1:${port}/`, { mode: 'no-cors' }))).then(() => null)";
        let mut read_log = || {
            let failed = browser.failed_requests().into_iter();
            refused.extend(failed.filter(|why| why.contains("ERR_UNSAFE_PORT")));
            refused.iter().any(|why| why.contains(":6000/"))
        };
        for some in ports.chunks(100) {
            browser.run(script, some);
            read_log();
        }
        until("port 6000 is refused", read_log);
        assert_eq!(refused.len(), 1, "{refused:?}");
    });
}
