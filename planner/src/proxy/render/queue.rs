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

/// The condition under which a HAProxy gets the script and its rules.
#[derive(Debug, Clone, Copy, Default)]
pub struct QueueRules {
    has_lua_per_thread: bool,
}

impl QueueRules {
    pub fn beside(spec: &ProxySpec) -> Self {
        let snippet = spec.snippets.global.as_ref();
        Self { has_lua_per_thread: snippet.is_some_and(|it| it.has_word("lua-load-per-thread")) }
    }

    /// On 2.6, the operator's own action would fail in a request that has been through ours.
    fn guarded(self, lines: String) -> String {
        let more = if self.has_lua_per_thread { " && version_atleast(3.0)" } else { "" };
        format!(".if feature(LUA){more}\n{lines}.endif\n")
    }

    fn rule(self, action: std::fmt::Arguments, only_if: &str) -> String {
        let is_any_shut = format!("{{ str({ANY_QUEUE}),map_str({CURRENT}/{QUEUE_MAP}) -m found }}");
        self.guarded(format!("  {action} if {is_any_shut}{only_if}\n"))
    }

    /// For a section after the operator's, whose own settings for Lua must come first.
    pub fn global(self, spec: &ProxySpec) -> String {
        let has_own_lua =
            spec.snippets.global.as_ref().is_some_and(|it| it.as_str().contains("lua"));
        let booleans =
            ".if version_atleast(3.1)\n  tune.lua.bool-sample-conversion normal\n.endif\n";
        let booleans = if has_own_lua { "" } else { booleans };
        self.guarded(format!("{booleans}  lua-load {CURRENT}/{SCRIPT_FILE}\n"))
    }

    /// What the edge answers itself never waits.
    pub fn of_routes(self, spec: &ProxySpec) -> String {
        let ready = spec.ready_path.as_ref().map(|path| format!(" !{{ path '{path}' }}"));
        let own = ready.unwrap_or_default() + " !{ path_beg /.well-known/acme-challenge/ }";
        self.rule(format_args!("http-request lua.tidewall-queue-route"), &own)
    }

    pub fn of_tcp_route(self, port: u16) -> String {
        let action = format_args!("tcp-request content lua.tidewall-queue-port {port}");
        MAY_WAIT.to_owned() + &self.rule(action, "")
    }

    pub fn of_http_calls(self, backend: &Token, only_if: &str) -> String {
        self.rule(format_args!("http-request lua.tidewall-queue-call {backend}"), only_if)
    }

    pub fn of_tcp_calls(self, backend: &Token) -> String {
        let action = format_args!("tcp-request content lua.tidewall-queue-connection {backend}");
        MAY_WAIT.to_owned() + &self.rule(action, "")
    }
}
