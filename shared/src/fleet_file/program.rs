//! The keys that services and jobs share: what runs, and what it is given.

use std::collections::{BTreeMap, BTreeSet};

use super::interpolate::{Name, Names};
use super::ports::Listening;
use super::source::Located;
use super::value::{Table, Value};
use super::{Attachments, ShippedImage, command, container, decode, health, placement, traffic};
use crate::base::ids::ServiceName;
use crate::base::units::{Period, Resources, Size};
use crate::spec::image::Declared;
use crate::spec::port::Ports;
use crate::spec::secret::{MAX_FILES_SIZE, SecretName};
use crate::spec::service::{EnvName, Health, RunSpec};
use crate::spec::template::{Hole, Template};

/// The variables that `${NAME}` can refer to, and those that the program gets.
pub struct Environment<'a> {
    pub names: Names<'a>,
    variables: BTreeMap<EnvName, Template>,
    uses: BTreeSet<ServiceName>,
    cluster: bool,
}

impl<'a> Environment<'a> {
    /// `env` and `secrets` win over `env_file`.
    pub fn read(
        table: &Table<'a>,
        ports: &Ports,
        attachments: &mut dyn Attachments,
    ) -> Result<Self, Located> {
        let mut fixed = BTreeMap::new();
        table.each("env_file", |value| {
            fixed.extend(env_file(value, attachments)?);
            Ok(())
        })?;
        let mut secret_names = BTreeSet::new();
        for (name, secret) in secrets(table)? {
            secret_names.insert(name.clone());
            fixed.insert(name, Hole::Secret(secret).into());
        }
        let uses: BTreeSet<_> = table.each("uses", Value::parsed)?.into_iter().collect();
        let cluster = table.read("cluster", Value::boolean)?.unwrap_or(false);
        let named = fixed.iter().map(|(name, text)| (name.to_string(), text.clone()));
        let given = given_variables(&uses, ports, cluster);
        let holes = given.iter().map(|(name, hole)| (name.clone(), hole.clone().into()));
        let mut names: Names =
            holes.chain(named).map(|(name, text)| (name, Name::Fixed(text))).collect();
        let entries = table.entries("env")?;
        for entry in &entries {
            if secret_names.contains(entry.key()) {
                return Err(entry.blame("`secrets` sets this variable too"));
            }
            let text = entry.written("a string, number or boolean")?;
            // It may build on the value that Tidewall gives its name.
            let refers_to_itself =
                ["}", "|"].iter().any(|end| text.contains(&format!("${{{}{end}", entry.key())));
            let built_on = given.get(entry.key()).filter(|_| refers_to_itself);
            let meaning =
                built_on.map_or(Name::Written(text), |hole| Name::Fixed(hole.clone().into()));
            names.insert(entry.key().into(), meaning);
        }
        for entry in &entries {
            fixed.insert(entry.parsed_key()?, entry.template(&names)?);
        }
        Ok(Self { names, variables: fixed, uses, cluster })
    }
}

/// Beside those that every replica has. `prices.shop` is PRICES too, unless a namesake is used.
fn given_variables(
    uses: &BTreeSet<ServiceName>,
    ports: &Ports,
    cluster: bool,
) -> BTreeMap<String, Hole> {
    let is_alone =
        |used: &&ServiceName| uses.iter().filter(|it| it.bare() == used.bare()).count() == 1;
    let bare = uses.iter().filter(is_alone).flat_map(|it| Hole::address_variables(it, &it.bare()));
    let spelled = uses.iter().flat_map(|it| Hole::address_variables(it, it));
    let own =
        ports.0.iter().map(|it| Hole::Port(it.name.clone())).chain(cluster.then_some(Hole::Peers));
    bare.chain(spelled).chain(own.map(|hole| (hole.name(), hole))).collect()
}

fn text_file(
    value: &Value,
    limit: Size,
    attachments: &mut dyn Attachments,
) -> Result<(String, Vec<u8>), Located> {
    let path = value.string()?;
    let bytes = attachments.file(&path, limit).map_err(|problem| value.blame(problem))?;
    Ok((path, bytes))
}

fn env_file(
    value: &Value,
    attachments: &mut dyn Attachments,
) -> Result<Vec<(EnvName, Template)>, Located> {
    let (path, bytes) = text_file(value, MAX_FILES_SIZE, attachments)?;
    attachments.keep_out_of_artifacts(&path);
    let text = decode::to_text(&path, &bytes).map_err(|error| value.blame(error))?;
    let entry = |(name, text): (String, String)| Ok((name.parse()?, Hole::Private(text).into()));
    (crate::fleet_file::env_file::read(&text)
        .and_then(|entries| entries.into_iter().map(entry).collect()))
    .map_err(|problem| value.blame(format_args!("{path}: {problem}")))
}

/// A list gives each variable the secret of its own name.
pub fn secrets(table: &Table) -> Result<Vec<(EnvName, SecretName)>, Located> {
    if table.get("secrets").is_some_and(|value| value.is_table()) {
        let entries = table.entries("secrets")?;
        return entries.iter().map(|entry| Ok((entry.parsed_key()?, entry.parsed()?))).collect();
    }
    table.each("secrets", |value| Ok((value.parsed()?, value.parsed()?)))
}

/// What a shipped image declares comes with the result.
pub fn run(
    table: &Table,
    environment: &Environment,
    Listening { role, number, ports }: Listening,
    attachments: &mut dyn Attachments,
) -> Result<(RunSpec, Declared), Located> {
    let names = &environment.names;
    let artifact = table.read("artifact", |value| {
        attachments.artifact(&value.string()?).map_err(|problem| value.blame(problem))
    })?;
    let (container, shipped) = container::read(table, names, (role, number), attachments)?;
    let (artifact, declared) = match shipped {
        Some(ShippedImage { archive, declared, .. }) => (Some(archive), declared),
        None => (artifact, Declared::default()),
    };
    let volumes = placement::volumes(table)?;
    let mut run = RunSpec {
        persistent: !volumes.own.is_empty() || environment.cluster,
        volumes: volumes.own,
        borrowed: volumes.borrowed,
        cluster: environment.cluster,
        limits: placement::limits(table)?,
        command: table.read("command", |value| command::read(value, names))?.unwrap_or_default(),
        tls: table.read("backend_tls", |value| traffic::backend_tls(value, attachments))?,
        env: environment.variables.clone(),
        uses: environment.uses.clone(),
        files: super::files::read(table, container.is_some(), attachments)?,
        secret_versions: BTreeMap::new(),
        mounts: super::host_mount::read(table)?,
        role,
        health: (table.read("health", |value| health::read(value, role, names))?)
            .unwrap_or(Health::default_for(role)),
        reserve: Resources {
            cpu: table.read("cpu", Value::amount)?.unwrap_or_default(),
            memory: table.read("memory", Value::amount)?.unwrap_or_default(),
        },
        stop_grace: table.amount_or("stop_grace", Period::seconds(10))?,
        stop_signal: table.read("stop_signal", Value::parsed)?,
        http2: traffic::main_protocol(table, &ports)?.1,
        ports,
        artifact,
        container,
    };
    let usual = run.persistent || !run.fixed_ports().is_empty();
    run.persistent = table.read("persistent", Value::boolean)?.unwrap_or(usual);
    Ok((run, declared))
}
