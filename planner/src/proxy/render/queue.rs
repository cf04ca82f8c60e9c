//! The rules by which requests and new connections enter a queue. `queue.lua` keeps them there.
//!
//! They come before every other rule, so that a request which waits through a reload can still be
//! forwarded untouched. A HAProxy that was built without Lua leaves them out.

use std::sync::LazyLock;

use shared::base::proxy_text::{CURRENT, QUEUE_MAP, Token};
use shared::haproxy::queue::ANY_QUEUE;
use shared::haproxy::render::File;
use shared::spec::edge::ProxySpec;

pub const SCRIPT_FILE: &str = "queue.lua";
pub static SCRIPT: LazyLock<File> = LazyLock::new(|| File::new(include_str!("queue.lua")));

/// A client that speaks second must outlast the longest `queue`.
pub const TCP_DEFAULTS: &str = "  mode tcp\n  timeout client 10m\n";
/// Without it, HAProxy lets no rule of a connection wait.
const MAY_WAIT: &str = "  tcp-request inspect-delay 10m\n";

fn with_lua(lines: String) -> String {
    format!(".if feature(LUA)\n{lines}.endif\n")
}

fn rule(action: std::fmt::Arguments, only_if: &str) -> String {
    let is_any_shut = format!("{{ str({ANY_QUEUE}),map_str({CURRENT}/{QUEUE_MAP}) -m found }}");
    with_lua(format!("  {action} if {is_any_shut}{only_if}\n"))
}

/// For a section after the operator's, whose own settings for Lua must come first.
pub fn global(spec: &ProxySpec) -> String {
    let has_own_lua = spec.snippets.global.as_ref().is_some_and(|it| it.as_str().contains("lua"));
    let booleans = ".if version_atleast(3.1)\n  tune.lua.bool-sample-conversion normal\n.endif\n";
    let booleans = if has_own_lua { "" } else { booleans };
    with_lua(format!("{booleans}  lua-load {CURRENT}/{SCRIPT_FILE}\n"))
}

/// What the edge answers itself never waits.
pub fn of_routes(spec: &ProxySpec) -> String {
    let ready = spec.ready_path.as_ref().map(|path| format!(" !{{ path '{path}' }}"));
    let own = ready.unwrap_or_default() + " !{ path_beg /.well-known/acme-challenge/ }";
    rule(format_args!("http-request lua.tidewall-queue-route"), &own)
}

pub fn of_tcp_route(port: u16) -> String {
    MAY_WAIT.to_owned()
        + &rule(format_args!("tcp-request content lua.tidewall-queue-port {port}"), "")
}

pub fn of_http_calls(backend: &Token, only_if: &str) -> String {
    rule(format_args!("http-request lua.tidewall-queue-call {backend}"), only_if)
}

pub fn of_tcp_calls(backend: &Token) -> String {
    MAY_WAIT.to_owned()
        + &rule(format_args!("tcp-request content lua.tidewall-queue-connection {backend}"), "")
}
