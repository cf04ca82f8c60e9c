//! In Compose a service calls another by name. Here it `uses` it, and gets an address for it.

use shared::spec::template::Hole;

use super::compose::Compose;
use super::draft::{NoteKind, TableDraft};
use super::service::ComposeService;
use super::variables::hole;
use super::yaml::{LineError, YamlNode};

pub struct ComposePeer {
    pub name: String,
    /// Each host name that it had.
    pub aliases: Vec<String>,
    pub port: Option<u16>,
    pub is_job: bool,
}

pub struct Peers(pub Vec<ComposePeer>);

/// The variables that `uses` sets, such as `DB_HOST` and `DB_PORT`.
pub fn variables_of(service: &str) -> [String; 2] {
    let names = service.parse().map(|name| Hole::address_of(&name).map(|hole| hole.name()));
    names.unwrap_or_default()
}

pub fn aliases(compose: &Compose, service: &ComposeService) -> Vec<String> {
    let networks = service.node.get("networks").map_or(&[][..], YamlNode::entries);
    let given = networks.iter().flat_map(|(_, network)| network.items_at("aliases"));
    let own = ["container_name", "hostname"].into_iter().filter_map(|key| service.node.get(key));
    let others = own.chain(given).filter_map(|node| compose.text(node).ok());
    others.chain([service.origin.into()]).collect()
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || "-_.".contains(c)
}

/// A `:PORT` at the start, and what follows it.
fn port_at_start(text: &str) -> (Option<u16>, &str) {
    let Some(rest) = text.strip_prefix(':') else { return (None, text) };
    let (digits, rest) = rest.split_at(rest.find(|c| !is_in_name(c)).unwrap_or(rest.len()));
    digits.parse().map_or((None, text), |port| (Some(port), rest))
}

impl Peers {
    /// Never the service itself, and never a job.
    pub fn called(&self, host: &str, draft: &TableDraft) -> Option<&ComposePeer> {
        let found = self.0.iter().find(|peer| peer.aliases.iter().any(|alias| alias == host));
        found.filter(|peer| !peer.is_job && !peer.aliases.contains(&draft.origin))
    }

    /// With each `scheme://name` and `name:port` of another service replaced by its address.
    pub fn readdress(&self, text: &str, from: &YamlNode, draft: &mut TableDraft) -> String {
        let (mut done, mut rest) = (String::new(), text);
        while let Some(start) = rest.find(is_in_name) {
            done.push_str(&rest[..start]);
            let end = rest[start..].find(|c| !is_in_name(c)).map_or(rest.len(), |end| start + end);
            let (host, (port, after)) = (&rest[start..end], port_at_start(&rest[end..]));
            let in_url = done.ends_with("://") || (done.ends_with('@') && done.contains("://"));
            // Otherwise it is a user's name, or a scheme.
            let is_host = !after.starts_with([':', '@']);
            let is_meant = |peer: &&ComposePeer| {
                is_host
                    && (in_url || port.is_some_and(|port| peer.port.is_none_or(|own| own == port)))
            };
            match self.called(host, draft).filter(is_meant) {
                Some(peer) => {
                    peer.address(port, from, draft);
                    let [host, port] = variables_of(&peer.name).map(|name| hole(&name));
                    done.push_str(&format!("{host}:{port}"));
                    rest = after;
                }
                None => {
                    done.push_str(host);
                    rest = &rest[end..];
                }
            }
        }
        done + rest
    }

    pub fn dependencies(
        &self,
        service: &YamlNode,
        draft: &mut TableDraft,
    ) -> Result<(), LineError> {
        for (name, node) in [service.pairs_at("depends_on")?, service.pairs_at("links")?].concat() {
            let name = name.split(':').next().unwrap_or_default();
            let Some(peer) = self.called(name, draft) else {
                draft.note(
                    NoteKind::Dropped,
                    &node,
                    format_args!("the wait for {name}, which is not a service here"),
                );
                continue;
            };
            draft.calls.entry(peer.name.clone()).or_default();
            if !draft.addressed.contains(&peer.name) {
                let [host, port] = variables_of(&peer.name);
                let message = format!(
                    "the host name {name} does not resolve. Have it call the address in {host} and {port}, or take {} out of `uses`",
                    peer.name
                );
                draft.note(NoteKind::ToDo, &node, message);
            }
        }
        Ok(())
    }
}

impl ComposePeer {
    /// Notes that the draft's settings now have its address.
    pub fn address(&self, port: Option<u16>, from: &YamlNode, draft: &mut TableDraft) {
        let called = draft.calls.entry(self.name.clone()).or_default();
        *called = called.or(port);
        draft.addressed.insert(self.name.clone());
        if let Some((own, port)) = self.port.zip(port).filter(|(own, port)| own != port) {
            let message = format!(
                "it called port {port} of {}, but a service has one port, and that is {own}",
                self.name
            );
            draft.note(NoteKind::ToDo, from, message);
        }
    }
}
