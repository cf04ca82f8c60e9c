//! `environment` and `env_file`: as variables, as secrets, and as other services' addresses.

use std::collections::BTreeMap;

use shared::spec::secret::{is_secret, looks_secret};
use shared::spec::template::Variable;

use super::addresses::{Peers, variables_of};
use super::compose::{Compose, read_as_text, read_variables};
use super::draft::{NoteKind, TableDraft, key, text};
use super::variables::{MARK, Place, SECRET, Variables, hole, secret_hole};
use super::yaml::{LineError, YamlNode, YamlValue};

const HOST_ENDINGS: [&str; 5] = ["HOSTNAME", "HOST", "SERVER", "ADDRESS", "ADDR"];

#[derive(Clone)]
struct Setting {
    value: String,
    from: YamlNode,
}

type Settings = BTreeMap<String, Setting>;

/// A service's variables, with the files that they came from.
pub struct ComposeEnvironment {
    files: Vec<(String, YamlNode)>,
    of_files: Settings,
    own: Settings,
}

impl ComposeEnvironment {
    pub fn read(
        compose: &Compose,
        service: &YamlNode,
        draft: &mut TableDraft,
    ) -> Result<Self, LineError> {
        let fill = |variables: &Variables, name: &str, value: &str, from: &YamlNode| {
            let value = variables
                .fill(value, if looks_secret(name) { Place::Secret } else { Place::Environment });
            Ok(Setting { value: value.map_err(|why| from.error(why))?, from: from.clone() })
        };
        let mut all = Self { files: Vec::new(), of_files: Settings::new(), own: Settings::new() };
        for node in service.items_at("env_file") {
            let path = compose.text(node.get("path").unwrap_or(node))?;
            match read_variables(&compose.on_disk(&path)) {
                Ok(entries) => {
                    // An entry can refer to those before it, unless the project has that name too.
                    let mut known = Variables(compose.variables.0.clone());
                    for (name, value) in entries {
                        let inherited =
                            compose.variables.0.contains_key(&name).then(|| format!("${{{name}}}"));
                        let Some(value) = value.or(inherited).map(|it| it.replace(MARK, "")) else {
                            continue;
                        };
                        let in_file = |why: LineError| {
                            node.error(format_args!("{name} in {path}: {}", why.message))
                        };
                        all.of_files.insert(
                            name.clone(),
                            fill(&known, &name, &value, node).map_err(in_file)?,
                        );
                        let plain = known.fill(&value, Place::EnvFile).unwrap_or_default();
                        known.0.entry(name).or_insert(plain);
                    }
                    all.files.push((path, node.clone()));
                }
                Err(why) => draft.note(
                    NoteKind::Dropped,
                    node,
                    format_args!("`env_file` {path}: {}", why.message),
                ),
            }
        }
        for (name, node) in service.pairs_at("environment")? {
            let setting = match node.value {
                YamlValue::Null if all.of_files.contains_key(&name) => continue,
                YamlValue::Null => fill(&compose.variables, &name, &format!("${{{name}}}"), &node)?,
                _ => fill(&compose.variables, &name, node.raw()?, &node)?,
            };
            all.own.insert(name, setting);
        }
        Ok(all)
    }

    pub fn port(&self) -> Option<u16> {
        self.own.get("PORT").or(self.of_files.get("PORT"))?.value.parse().ok()
    }

    /// Before it is written, since what a service uses decides which names are free.
    pub fn readdress(&mut self, peers: &Peers, draft: &mut TableDraft) {
        let mut all = self.of_files.clone();
        all.extend(self.own.clone());
        let mut changed = Settings::new();
        for (name, Setting { value, from }) in &all {
            let mut change = |name: &str, value| {
                changed.insert(name.into(), Setting { value, from: from.clone() })
            };
            let stem = HOST_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending));
            let Some((stem, peer)) = stem.zip(peers.called(value, draft)) else {
                let new = peers.readdress(value, from, draft);
                if new != *value {
                    change(name, new);
                }
                continue;
            };
            let ([host, port], sibling) = (variables_of(&peer.name), format!("{stem}PORT"));
            peer.address(all.get(&sibling).and_then(|it| it.value.parse().ok()), from, draft);
            change(name, hole(&host));
            change(&sibling, hole(&port));
            if !all.contains_key(&sibling) {
                let message = format!(
                    "{} is not at its usual port. Check that the program reads {sibling}",
                    peer.name
                );
                draft.note(NoteKind::ToDo, from, message);
            }
        }
        for (name, setting) in changed {
            if self.of_files.contains_key(&name) && !self.own.contains_key(&name) {
                self.of_files.insert(name, setting);
            } else {
                self.own.insert(name, setting);
            }
        }
    }

    pub fn write(self, compose: &Compose, draft: &mut TableDraft) {
        let given: Vec<_> = draft.calls.keys().flat_map(|name| variables_of(name)).collect();
        let is_taken = |name: &String| given.contains(name) || Variable::named(name).is_some();
        let mut settings = self.files_or_their_settings(compose, &is_taken, draft);
        settings.extend(self.own);
        for (name, Setting { value, from }) in settings {
            let is_as_given = value == hole(&name) || (name == "HOST" && value == "0.0.0.0");
            let builds_on_it =
                given.contains(&name) && !is_as_given && value.contains(&hole(&name));
            if !is_taken(&name) || builds_on_it {
                write_variable(&name, &value, &from, draft);
            } else if !is_as_given && name != "PORT" {
                draft.note(NoteKind::Changed, &from, format_args!("Tidewall sets {name} itself"));
            }
        }
    }

    /// Names the files if they can stay as they are. Otherwise it returns what they hold.
    fn files_or_their_settings(
        &self,
        compose: &Compose,
        is_taken: &dyn Fn(&String) -> bool,
        draft: &mut TableDraft,
    ) -> Settings {
        let Some((_, first)) = self.files.first() else { return Settings::new() };
        let on_disk: Option<Vec<_>> =
            self.files.iter().map(|(path, _)| read_as_text(&compose.on_disk(path))).collect();
        let on_disk: BTreeMap<_, _> = on_disk.into_iter().flatten().flatten().collect();
        let obstacle = self
            .of_files
            .iter()
            .find(|(name, setting)| is_taken(name) || on_disk.get(*name) != Some(&setting.value));
        let Some((obstacle, _)) = obstacle else {
            let paths = self.files.iter().map(|(path, _)| text(&compose.as_seen_from_out(path)));
            draft.set("env_file", paths.collect::<Vec<_>>(), first);
            return Settings::new();
        };
        let message = format!(
            "{obstacle} cannot stay as `env_file` has it, so that file's variables are written out here. Look for passwords among them"
        );
        draft.note(NoteKind::Changed, first, message);
        let mut settings = self.of_files.clone();
        for (name, setting) in &mut settings {
            // Addresses in it may be holes by now.
            if is_secret(name, &setting.value)
                && !setting.value.contains(&format!("{MARK}{SECRET}"))
            {
                setting.value = secret_hole(name);
            }
        }
        settings
    }
}

fn write_variable(name: &str, value: &str, from: &YamlNode, draft: &mut TableDraft) {
    let parts: Vec<_> = value.split(MARK).collect();
    if parts.iter().step_by(2).rev().skip(1).any(|before_hole| before_hole.ends_with('$')) {
        let message =
            format_args!("{name}, since a fleet file cannot have a \"$\" just before a variable");
        return draft.note(NoteKind::Dropped, from, message);
    }
    let secrets = parts.iter().skip(1).step_by(2).filter_map(|hole| hole.strip_prefix(SECRET));
    for secret in secrets {
        draft.note(
            NoteKind::ToDo,
            from,
            format_args!("{secret} is a secret now: `tidewall secret set {secret}`"),
        );
        if value == secret_hole(secret) {
            return draft.set(key("secrets", name), secret, from);
        }
        draft.set(key("secrets", secret), secret, from);
    }
    let part = |(index, part): (usize, &&str)| match index % 2 {
        0 => (*part).to_owned(),
        _ => hole(part.trim_start_matches(SECRET)),
    };
    draft.set(
        key("env", name),
        text(&parts.iter().enumerate().map(part).collect::<String>()),
        from,
    );
}
