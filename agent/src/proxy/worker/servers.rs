//! Commands and listings that admissions and removals share.

use std::collections::BTreeSet;

use shared::base::proxy_text::Token;
use shared::haproxy::op::ServerRef;

use crate::proxy::session::SocketCommand;

pub fn set_state(at: &ServerRef, state: &str) -> SocketCommand {
    SocketCommand::silent(format!("set server {at} state {state}"))
}

pub fn backends_of<'a>(servers: impl Iterator<Item = &'a ServerRef>) -> BTreeSet<&'a Token> {
    servers.map(|at| &at.backend).collect()
}
