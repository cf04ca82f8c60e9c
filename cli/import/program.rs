//! What a service runs, how it is checked, and how many of it there are.

use std::time::Duration;

use agent::docker::Docker;
use shared::base::units::Size;
use shared::spec::image::{Declared, ImageName, declared_in};
use shared::spec::secret::looks_secret;

use super::addresses::Peers;
use super::compose::Compose;
use super::draft::{NoteKind, TableDraft, key, table, text};
use super::service::ComposeService;
use super::variables::words;
use super::yaml::{LineError, YamlNode, YamlValue};

/// No registry has this name, so nobody else's image can be pulled under it.
const NO_REGISTRY: &str = "registry.invalid";
const DOCKER_PATIENCE: Duration = Duration::from_secs(5);

/// What the image declares, if this machine's Docker has it.
pub async fn local_image(name: &ImageName) -> Option<Declared> {
    let inspect = async {
        Docker::new(&crate::input::image::socket()?)?.inspect("images", name.as_str()).await
    };
    let image = tokio::time::timeout(DOCKER_PATIENCE, inspect).await.ok()?.ok()??;
    Some(declared_in(&image["Config"]))
}

pub async fn image(
    compose: &Compose,
    service: &ComposeService<'_>,
    draft: &mut TableDraft,
) -> Result<(), LineError> {
    let parsed = |name: String| name.parse::<ImageName>().map_err(|why| service.node.error(why));
    let named = compose.text_at(service.node, "image")?.map(parsed).transpose()?;
    let Some(build) = service.node.get("build") else {
        if let Some(name) = named {
            draft.set("image", name.as_str(), service.node);
        }
        return Ok(());
    };
    // Compose joins the two with "-", and its first version with "_".
    let (project, own) = (compose.project()?, service.origin.to_lowercase());
    let usual = ["-", "_"].iter().filter_map(|joint| parsed(format!("{project}{joint}{own}")).ok());
    let candidates: Vec<_> = named.map_or_else(|| usual.collect(), |name| vec![name]);
    let command = format!("`docker compose build {}`", service.origin);
    for name in &candidates {
        if local_image(name).await.is_some() {
            draft.set("image", table([("local", name.as_str().into())]), build);
            let message = format!(
                "Tidewall builds nothing. It ships this machine's image {name}, so run {command} before each `apply`"
            );
            draft.note(NoteKind::Changed, build, message);
            return Ok(());
        }
    }
    let name = candidates.first().map_or(&*service.name, ImageName::as_str);
    let is_pushed = name.contains('/');
    draft.set(
        "image",
        if is_pushed { name.into() } else { format!("{NO_REGISTRY}/{name}") },
        build,
    );
    let other_way = if is_pushed { "push it" } else { "push it and name it in `image`" };
    let message = format!(
        "Tidewall builds nothing, and this machine has no image {name}. Run {command}; then {other_way}, or write `image = {{ local = \"{name}\" }}`"
    );
    draft.note(NoteKind::ToDo, build, message);
    Ok(())
}

fn command(
    compose: &Compose,
    node: &YamlNode,
    draft: &mut TableDraft,
) -> Result<Vec<String>, LineError> {
    let (command, written) = match &node.value {
        YamlValue::List(items) => {
            (items.iter().map(|it| compose.text(it)).collect::<Result<_, _>>()?, &items[..])
        }
        _ => (
            words(&compose.text(node)?).map_err(|why| node.error(why))?,
            std::slice::from_ref(node),
        ),
    };
    note_secrets(compose, written, draft);
    Ok(command)
}

fn note_secrets(compose: &Compose, written: &[YamlNode], draft: &mut TableDraft) {
    for name in compose.variables.0.keys().filter(|name| looks_secret(name)) {
        let has_it = |node: &&YamlNode| {
            let text = node.raw().unwrap_or_default().replace("$$", "");
            text.contains(&format!("${name}")) || text.contains(&format!("${{{name}"))
        };
        if let Some(node) = written.iter().find(has_it) {
            let message = format!(
                "the value of {name} is written into a command, where a secret cannot go. Have the program read a variable or a file"
            );
            draft.note(NoteKind::ToDo, node, message);
        }
    }
}

pub fn commands(
    compose: &Compose,
    service: &ComposeService,
    peers: &Peers,
    draft: &mut TableDraft,
) -> Result<(), LineError> {
    for key in ["entrypoint", "command"] {
        let Some(node) = service.node.get(key) else { continue };
        let words = command(compose, node, draft)?;
        let words: Vec<_> =
            words.iter().map(|word| text(&peers.readdress(word, node, draft))).collect();
        if key == "command" && words.is_empty() {
            draft.note(NoteKind::Dropped, node, "an empty `command`; the image's own applies");
        } else {
            draft.set(key, words, node);
        }
    }
    for (from, to) in
        [("user", "user"), ("stop_grace_period", "stop_grace"), ("stop_signal", "stop_signal")]
    {
        let Some(node) = service.node.get(from) else { continue };
        draft.set(to, text(&compose.text(node)?), node);
    }
    if compose.is_on(service.node, "init")? {
        draft.set("init", true, service.node);
    }
    Ok(())
}

pub fn health(
    compose: &Compose,
    service: &YamlNode,
    draft: &mut TableDraft,
) -> Result<(), LineError> {
    let Some(check) = service.get("healthcheck") else { return Ok(()) };
    let test = check.items_at("test");
    let words = test.iter().map(|word| compose.text(word)).collect::<Result<Vec<_>, _>>()?;
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let command = match words[..] {
        _ if compose.is_on(check, "disable")? => return Ok(()),
        ["NONE", ..] => return Ok(()),
        [] => {
            draft.note(
                NoteKind::Dropped,
                check,
                "a `healthcheck` without a `test`; an image's own is not run",
            );
            return Ok(());
        }
        ["CMD", ref command @ ..] => command.to_vec(),
        ["CMD-SHELL", script, ..] | [script] => vec!["/bin/sh", "-c", script],
        _ => return Err(check.error("`test` must begin with CMD, CMD-SHELL or NONE")),
    };
    note_secrets(compose, test, draft);
    draft.set("health.command", command.into_iter().map(text).collect::<Vec<_>>(), check);
    for name in ["interval", "timeout"] {
        let Some(node) = check.get(name) else { continue };
        draft.set(key("health", name), text(&compose.text(node)?), node);
    }
    if let Some(retries) = check.get("retries").filter(|it| it.raw().is_ok_and(|it| it != "3")) {
        draft.note(
            NoteKind::Changed,
            retries,
            "`healthcheck.retries`: three failures in a row restart a replica",
        );
    }
    // A replica that starts is checked often, and until `update.deadline`.
    let known =
        ["test", "interval", "timeout", "retries", "disable", "start_period", "start_interval"];
    draft.drop_others(service, "healthcheck", &known);
    Ok(())
}

pub fn resources(
    compose: &Compose,
    service: &YamlNode,
    draft: &mut TableDraft,
) -> Result<(), LineError> {
    let amounts = [
        ("deploy.resources.reservations.cpus", "cpu"),
        ("deploy.resources.reservations.memory", "memory"),
        ("mem_reservation", "memory"),
        ("deploy.resources.limits.cpus", "limits.cpu"),
        ("cpus", "limits.cpu"),
        ("deploy.resources.limits.memory", "limits.memory"),
        ("mem_limit", "limits.memory"),
        ("deploy.resources.limits.pids", "limits.pids"),
        ("pids_limit", "limits.pids"),
    ];
    for (from, to) in amounts {
        let Some(node) = service.at(from) else { continue };
        match (compose.text(node)?, to.ends_with("memory")) {
            // To Docker these mean no limit.
            (amount, _) if amount.parse::<f64>().is_ok_and(|it| it <= 0.0) => {}
            (bytes, true) if bytes.parse::<u64>().is_ok() => {
                draft.set(to, Size(bytes.parse().unwrap_or_default()).to_string(), node);
            }
            (amount, _) => draft.set(to, number(&amount), node),
        }
    }
    draft.drop_others(service, "deploy.resources.limits", &["cpus", "memory", "pids"]);
    draft.drop_others(service, "deploy.resources.reservations", &["cpus", "memory"]);
    for node in service.items_at("deploy.placement.constraints") {
        let rule = compose.text(node)?;
        let sides = rule.split_once("==").map(|(left, right)| (left.trim(), right.trim()));
        match sides.map(|(left, right)| (left.strip_prefix("node.labels."), left, text(right))) {
            Some((Some(label), _, value)) => draft.set(key("placement.labels", label), value, node),
            Some((_, "node.hostname", name)) => draft.set("placement.nodes", name, node),
            _ => draft.note(NoteKind::Dropped, node, format_args!("the constraint `{rule}`")),
        }
    }
    draft.drop_others(service, "deploy.placement", &["constraints"]);
    draft.drop_others(service, "deploy", &["replicas", "mode", "resources", "placement", "labels"]);
    Ok(())
}

pub fn count(
    compose: &Compose,
    service: &YamlNode,
    draft: &mut TableDraft,
) -> Result<(), LineError> {
    if compose.text_at(service, "deploy.mode")?.is_some_and(|mode| mode == "global") {
        draft.set("replicas", "global", service);
    } else if let Some(node) = service.at("deploy.replicas").or(service.get("scale")) {
        draft.set("replicas", number(&compose.text(node)?), node);
    }
    let is_several = draft
        .entries
        .iter()
        .any(|it| it.key == "replicas" && it.value.as_integer().is_none_or(|count| count > 1));
    if is_several && draft.entries.iter().any(|it| it.key.starts_with("volumes.")) {
        draft.note(NoteKind::ToDo, service, "its replicas shared their volumes, and here each has its own. Keep one replica, or set `separate_data = true`");
    }
    Ok(())
}

fn number(amount: &str) -> toml::Value {
    let fraction = || amount.parse::<f64>().map_or_else(|_| text(amount), toml::Value::from);
    amount.parse::<i64>().map_or_else(|_| fraction(), toml::Value::from)
}
