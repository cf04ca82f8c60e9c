//! gunicorn and Node.js, under HTTP/2, WebSockets, slow downloads and idle keep-alive connections.

use std::net::SocketAddr;

use kit::{DevFleet, Load, Running, service};

use super::clients::{Client, Download};
use super::{
    GUNICORN, NODE, NODE_PATH, PYTHON, await_reloads, fleet_with, gunicorn, prepare_https, program,
    proxy_table, route,
};
use crate::{await_wait, finish};

const HOSTS: [&str; 2] = ["shop.test", "chat.test"];

fn services(version: &str) -> String {
    // The test decides how long its WebSockets and downloads last, however slow the machine is.
    let chat = format!("env.NODE_PATH = {NODE_PATH:?}\ndrain = \"5m\"\n{}", route("chat.test"));
    gunicorn(version, &format!("replicas = 2\n{}", route("shop.test")))
        + &program("chat", &[NODE, "chat.js"], version, &chat)
}

struct Site {
    /// They never pause, and are there throughout.
    busy: [Client; 3],
    slow_posts: Load,
    https: Vec<SocketAddr>,
    fleet: DevFleet,
}

/// What is open from before a change.
struct Open {
    idle: [Client; 4],
    websockets: Client,
    downloads: Vec<Download>,
}

impl Site {
    fn start() -> Option<Self> {
        let fleet = fleet_with(&[GUNICORN, NODE, &format!("{NODE_PATH}/ws")])?;
        let (http, https) = (fleet.proxies(), prepare_https(&fleet, &HOSTS));
        fleet.apply(&(proxy_table(&fleet, 0) + &services("v1"))).ok();
        let busy = [
            Client::start(&fleet, NODE, "http2.js shop.test", &https),
            Client::start(&fleet, NODE, "http2.js chat.test", &https),
            Client::start(&fleet, NODE, "websocket.js 4 chat.test", &http),
        ];
        let slow_posts = Load::of(&http, "shop.test", &[("POST", "/slow?50")]);
        Some(Self { busy, slow_posts, https, fleet })
    }

    fn open(&self) -> Open {
        let (fleet, http, https) = (&self.fleet, self.fleet.proxies(), &self.https);
        let idle = |line, edges| Client::start(fleet, PYTHON, line, edges);
        let download = |edge: &SocketAddr| {
            ["--http1.1", "--http2"].map(|flag| Download::begin(fleet, flag, "chat.test", *edge))
        };
        Open {
            idle: [
                idle("idle.py http shop.test", &http),
                idle("idle.py http chat.test", &http),
                idle("idle.py https shop.test", https),
                idle("idle.py https chat.test", https),
            ],
            websockets: Client::start(fleet, NODE, "websocket.js Infinity chat.test", &http),
            downloads: https.iter().flat_map(download).collect(),
        }
    }

    /// The long connections end on the old replica, which is by then out of rotation. The idle ones
    /// are used again only when it has gone.
    fn see_through(&self, update: Running, open: Open, [old, new]: [&str; 2]) {
        for client in self.busy.iter() {
            client.await_version(new);
        }
        await_wait(&self.fleet, "chat/1 to drain");
        // Each kind in turn is the last to hold the replica.
        if old == "v1" {
            for download in open.downloads {
                download.finish();
            }
            open.websockets.finish_on(old);
        } else {
            open.websockets.finish_on(old);
            for download in open.downloads {
                download.finish();
            }
        }
        update.wait().ok();
        for client in open.idle {
            client.finish_on(new);
        }
    }

    fn finish_on(self, version: &str) {
        for client in self.busy {
            client.finish_on(version);
        }
        finish(self.slow_posts);
    }
}

#[test]
fn updates_without_a_reload_fail_no_request() {
    let _turn = super::turn();
    let Some(site) = Site::start() else { return };
    let reloads = site.fleet.reloads();
    for versions @ [_, new] in [["v1", "v2"], ["v2", "v3"]] {
        let open = site.open();
        site.see_through(site.fleet.start_apply(&services(new)), open, versions);
    }
    assert_eq!(site.fleet.reloads(), reloads);
    site.finish_on("v3");
}

#[test]
fn updates_with_reloads_fail_no_request() {
    let _turn = super::turn();
    let Some(site) = Site::start() else { return };
    let fleet = &site.fleet;

    // One apply updates two services, adds a third, and changes the proxies.
    let (open, reloads) = (site.open(), fleet.reloads());
    let file = proxy_table(fleet, 1) + &services("v2") + &service("blog", "v1", "");
    let update = fleet.start_apply(&file);
    await_reloads(fleet, &reloads);
    site.see_through(update, open, ["v1", "v2"]);

    // The update comes when the workers that hold the connections are long out of date.
    let open = site.open();
    for edition in 2..8 {
        let reloads = fleet.reloads();
        fleet.apply(&proxy_table(fleet, edition)).ok();
        await_reloads(fleet, &reloads);
    }
    site.see_through(fleet.start_apply(&services("v3")), open, ["v2", "v3"]);
    site.finish_on("v3");
}

#[test]
fn a_server_of_http2_alone_is_checked_by_its_host_and_updated_with_no_reload() {
    let Some(fleet) = fleet_with(&[NODE]) else { return };
    let keys = "protocol = 'http2'\nroute = 'strict.test'\nhealth = '/healthz'";
    let strict = |version| program("strict", &[NODE, "strict.js"], version, keys);
    fleet.apply(&strict("v1")).ok();
    let (reloads, load) =
        (fleet.reloads(), Load::of(&fleet.proxies(), "strict.test", &[("POST", "/")]));
    fleet.apply(&strict("v2")).ok();
    load.await_more(20);
    finish(load);
    assert_eq!(fleet.reloads(), reloads);
    assert_eq!(fleet.get("strict.test", "/").body, "v2");
}
