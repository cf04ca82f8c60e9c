//! Getting a certificate on the strength of a join token: for a new node, or again for a known one.

use shared::base::digest::Digest;
use std::cell::RefCell;
use std::path::Path;

use anyhow::Context;
use files::disk::{self, Survives};
use shared::wire::node::{ANOTHER_FLEET, Feature, HostFacts, JoinRequest, Joined, Rejoining};
use shared::wire::{Problem, ProblemCode};
use transport::client::Client;
use transport::pki::ca;
use transport::pki::identity::Credential;
use transport::pki::live::LiveCredential;
use transport::pki::token::{Purpose, Token};
use transport::routes::coordinator::Join;

use super::membership::{Membership, internal, until_answered};
use crate::proxy::Haproxy;
use crate::settings::Settings;

/// Stored before the first attempt, so that the coordinator recognises a repeated one.
const JOINING_KEY_FILE: &str = "joining-key.json";
const RETIRED_CA: &str = "its join token is from a CA that has been replaced. Make a new one. If the \
                          coordinator has a backup from before that, restore it with --new-ca first";

pub async fn join(dir: &Path, settings: &Settings, host: &HostFacts) -> anyhow::Result<Membership> {
    let token = settings.token.as_deref();
    let token = Token::parse(
        Purpose::Join,
        token.context("this node has not joined a fleet: give it a `token`")?,
    )?;
    let key_file = dir.join(JOINING_KEY_FILE);
    let key = disk::load(&key_file)?.map_or_else(ca::new_key, Ok)?;
    disk::save(&key_file, &key, Survives::PowerLoss)?;

    let coordinator = settings.coordinator_address()?;
    let client = Client::for_joining(&coordinator, token.ca)?;
    let request = JoinRequest {
        features: Feature::ALL.into(),
        mesh: settings.mesh_fitness(host.address.ip()),
        secret: token.secret,
        name: settings.node_name()?,
        csr: ca::signing_request(&key)?,
        host: host.clone(),
        rejoins: None,
        haproxy_problem: Haproxy::locate(settings.haproxy.as_deref())
            .err()
            .map(|error| format!("{error:#}")),
    };
    let joined = until_answered(async || client.execute(Join::request(&request)).await).await;
    let Joined { fleet, node, roles, certificate, ca } = joined.context("cannot join")?;
    let credential = LiveCredential::new(Credential { ca, certificate, key })?;
    let membership = Membership {
        fleet,
        node,
        roles,
        address: host.address.ip(),
        port: host.address.port(),
        removed: false,
        coordinator: coordinator.into(),
        standbys: RefCell::default(),
        credential,
        former_cas: RefCell::default(),
    };
    membership.save(dir)?;
    std::fs::remove_file(key_file)?;
    Ok(membership)
}

/// That of the token which it has been given, unless that is its own.
fn other_ca(membership: &Membership, settings: &Settings) -> Option<Digest> {
    let token = Token::parse(Purpose::Join, settings.token.as_deref()?).ok()?;
    Some(token.ca).filter(|ca| *ca != membership.credential.trust().issuer)
}

/// Whether it has been given a token of a CA that it has yet to get a certificate of.
pub fn has_token_of_new_ca(membership: &Membership, settings: &Settings) -> bool {
    other_ca(membership, settings).is_some_and(|ca| !membership.former_cas.borrow().contains(&ca))
}

/// For a node that does not share a CA with its coordinator.
pub fn advice_on_ca(membership: &Membership, settings: &Settings) -> String {
    let advice = match other_ca(membership, settings) {
        Some(_) => RETIRED_CA,
        None => "if the CA was replaced, start the agent with a fresh join token",
    };
    format!("Its replicas run on; {advice}")
}

/// Gets a certificate for the same id and key.
pub async fn rejoin(
    membership: &Membership,
    dir: &Path,
    settings: &Settings,
    host: &HostFacts,
) -> Result<(), Problem> {
    let Joined { certificate, ca, .. } = ask_to_rejoin(membership, settings, host).await?;
    membership.take_certificate(dir, certificate, Some(ca))
}

/// It changes nothing on the host.
pub async fn ask_to_rejoin(
    membership: &Membership,
    settings: &Settings,
    host: &HostFacts,
) -> Result<Joined, Problem> {
    let refused = |why: &dyn std::fmt::Display| Problem::new(ProblemCode::Forbidden, why);
    let token = settings.token.as_deref().ok_or_else(|| refused(&"it has no join token"))?;
    let token = Token::parse(Purpose::Join, token).map_err(|why| refused(&why))?;
    let credential = membership.credential.current();
    let is_of_own_ca = membership.credential.trust().issuer == token.ca;
    if !is_of_own_ca && membership.former_cas.borrow().contains(&token.ca) {
        return Err(refused(&RETIRED_CA));
    }
    // Only the fleet's id tells a new CA from another fleet's.
    let fleet = (!is_of_own_ca).then_some(membership.fleet);
    let request = JoinRequest {
        features: Feature::ALL.into(),
        mesh: settings.mesh_fitness(host.address.ip()),
        secret: token.secret.clone(),
        name: settings.node_name().map_err(internal)?,
        csr: ca::signing_request(&credential.key).map_err(internal)?,
        haproxy_problem: None,
        host: host.clone(),
        rejoins: Some(Rejoining { node: membership.node, roles: membership.roles.clone(), fleet }),
    };
    let at = async |address: &str| {
        Client::for_joining(address, token.ca)
            .map_err(internal)?
            .execute(Join::request(&request))
            .await
    };
    let joined = membership.reach(settings, at).await?;
    if fleet.is_some_and(|own| own != joined.fleet) {
        return Err(Problem::new(ProblemCode::Conflict, ANOTHER_FLEET));
    }
    Ok(joined)
}
