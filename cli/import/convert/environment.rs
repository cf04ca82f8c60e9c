//! `environment` and `env_file`: as variables, and as secrets.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use shared::base::text::joined;
use shared::fleet_file::{FileError, env_file};
use shared::spec::secret::MAX_FILES_SIZE;
use shared::spec::template::Variable;

use super::Target;
use super::draft::{NoteKind, TableDraft, key, text};
use super::secrets::{Secret, SecretNames};
use crate::import::load::node::Node;
use crate::import::load::source::{read_text, read_variables};
use crate::import::load::variables::{
    MARK, MAX_FILLED_BYTES, Place, Variables, holes, is_secret, refuse_demanded, secret_hole,
};

#[derive(Clone)]
struct Setting {
    /// With holes for its secrets.
    value: String,
    /// As Compose would give it.
    plain: String,
    /// One for each hole.
    secrets: Vec<Secret>,
    from: Node,
}

type Settings = BTreeMap<String, Setting>;

/// A service's variables, with the files that they came from.
#[derive(Default)]
pub struct Environment {
    files: Vec<(PathBuf, Node)>,
    of_files: Settings,
    own: Settings,
    /// What an entry of a file can refer to.
    known: Variables,
    size: usize,
}

impl Setting {
    fn new(
        variables: &Variables,
        name: &str,
        written: &str,
        from: &Node,
    ) -> Result<Self, FileError> {
        let fill = |place| {
            variables.fill(written, place).map_err(|why| from.error(format_args!("{name}: {why}")))
        };
        let (value, plain) = (fill(Place::of_variable(name))?, fill(Place::Elsewhere)?);
        Ok(Self::of(variables, value, plain, from))
    }

    fn of(variables: &Variables, value: String, plain: String, from: &Node) -> Self {
        let secret = |name: &str| Secret::new(name, variables.values.get(name).map(String::as_str));
        Self { secrets: holes(&value).map(secret).collect(), value, plain, from: from.clone() }
    }
}

/// In the `raw` format, all that follows the `=` is the value.
fn read_raw(path: &Path) -> Result<Vec<(String, Option<String>)>, FileError> {
    let text = read_text(path, MAX_FILES_SIZE)?;
    let lines =
        text.lines().map(str::trim_start).filter(|it| !it.is_empty() && !it.starts_with('#'));
    let entry = |line: &str| {
        let (name, value) = line.split_once('=').unzip();
        (name.unwrap_or(line).into(), value.map(|value| value.replace('$', "$$")))
    };
    Ok(lines.map(entry).collect())
}

impl Environment {
    pub fn read(service: &Node, draft: &mut TableDraft) -> Result<Self, FileError> {
        let (mut all, mut unset) = (Self::default(), Vec::new());
        for node in service.items_at("env_file") {
            all.read_file(node, draft)?;
        }
        for (name, node) in service.entries_at("environment") {
            let variables = &node.position.source.variables;
            let setting = match variables.values.contains_key(name) {
                _ if !node.is_null() => Setting::new(variables, name, node.raw()?, node)?,
                true => inherited(variables, name, node),
                false => {
                    unset.extend((!all.of_files.contains_key(name)).then_some(name));
                    continue;
                }
            };
            all.count(&setting)?;
            all.own.insert(name.clone(), setting);
        }
        if let Some(node) = service.get("environment").filter(|_| !unset.is_empty()) {
            let message = format!(
                "left unset, since neither .env nor --var has them: {}",
                joined(unset, ", ")
            );
            draft.note(NoteKind::Changed, node, message);
        }
        Ok(all)
    }

    fn count(&mut self, setting: &Setting) -> Result<(), FileError> {
        self.size += setting.plain.len();
        if self.size > MAX_FILLED_BYTES {
            return Err(setting
                .from
                .error("filled in, the variables together are over the limit of 1MiB"));
        }
        Ok(())
    }

    fn read_file(&mut self, node: &Node, draft: &mut TableDraft) -> Result<(), FileError> {
        let named = node.get("path").unwrap_or(node);
        let path = named.path()?;
        if !path.is_file() {
            if node.flag_at("required")? != Some(false) {
                let message = format!(
                    "`env_file` {}, which is not there. Make it, and import again",
                    named.filled(Place::Path)?
                );
                draft.note(NoteKind::Dropped, node, message);
            }
            return Ok(());
        }
        let is_raw = node.text_at("format")?.is_some_and(|it| it == "raw");
        // An entry can refer to those before it, unless the project has that name too.
        let project = &*node.position.source.variables;
        self.known.overlay(project);
        let mut left_empty = BTreeSet::new();
        for (name, value) in if is_raw { read_raw(&path) } else { read_variables(&path) }? {
            let file = path.file_name().unwrap_or_default().display();
            let refuse = |why| node.error(format_args!("{file}: {name}: {why}"));
            let is_of_project = project.values.contains_key(&name);
            let (setting, unset) = match value.map(|it| it.replace(MARK, "")) {
                Some(value) => {
                    let setting = Setting::new(&self.known, &name, &value, node)?;
                    let (_, unset) =
                        self.known.trace(&value, Place::of_variable(&name)).map_err(refuse)?;
                    if !is_of_project {
                        self.known.define(&name, &value).map_err(refuse)?;
                    }
                    (setting, unset)
                }
                None if !is_of_project => continue,
                None if project.holds_secret(&name) => {
                    (inherited(project, &name, node), Vec::new())
                }
                None => {
                    (inherited(project, &name, node), project.unset_within(&name, Place::Elsewhere))
                }
            };
            refuse_demanded(&unset).map_err(refuse)?;
            left_empty.extend(unset.into_iter().map(|it| it.name));
            self.count(&setting)?;
            self.of_files.insert(name, setting);
        }
        if !left_empty.is_empty() {
            let message = format!(
                "left empty in `env_file`, since neither .env nor --var has them: {}",
                joined(left_empty, ", ")
            );
            draft.note(NoteKind::Changed, node, message);
        }
        self.files.push((path, node.clone()));
        Ok(())
    }

    fn get(&self, name: &str) -> Option<&Setting> {
        self.own.get(name).or(self.of_files.get(name))
    }

    /// As Compose would give them, passwords and all.
    pub fn values(&self) -> impl Iterator<Item = (&str, &str)> {
        let of_files = self.of_files.iter().filter(|(name, _)| !self.own.contains_key(*name));
        self.own.iter().chain(of_files).map(|(name, setting)| (&**name, &*setting.plain))
    }

    pub fn port(&self, name: &str) -> Option<u16> {
        self.get(name)?.plain.trim().parse().ok()
    }

    /// Those that go into the fleet file itself.
    fn written(&self) -> Vec<(&String, Setting)> {
        let mut all: Vec<_> = self.own.iter().map(|(name, it)| (name, it.clone())).collect();
        if self.obstacle().is_some() {
            for (name, setting) in self.of_files.iter().filter(|it| !self.own.contains_key(it.0)) {
                let mut setting = setting.clone();
                if setting.secrets.is_empty() && is_secret(name, &setting.plain) {
                    setting.value = secret_hole(name);
                    setting.secrets.push(Secret::new(name, Some(&setting.plain)));
                }
                all.push((name, setting));
            }
        }
        all
    }

    pub fn secrets(&self) -> Vec<Secret> {
        self.written().into_iter().flat_map(|(_, setting)| setting.secrets).collect()
    }

    pub fn write(
        &self,
        main_port: Option<u16>,
        names: &SecretNames,
        out: &Target,
        draft: &mut TableDraft,
    ) {
        self.name_files(out, draft);
        for (name, setting) in &self.written() {
            let Setting { plain, from, .. } = setting;
            let is_as_given = match Variable::named(name) {
                None => {
                    self.write_variable(name, setting, names, draft);
                    continue;
                }
                Some(Variable::Host) => plain == "0.0.0.0",
                Some(Variable::Port) => main_port.is_none() || main_port == self.port(name),
                Some(_) => false,
            };
            if !is_as_given {
                draft.note(
                    NoteKind::Dropped,
                    from,
                    format_args!("{name}={plain}: Tidewall sets {name} itself"),
                );
            }
        }
    }

    /// An entry of its files that a fleet file would read otherwise than Compose.
    fn obstacle(&self) -> Option<&String> {
        let as_text = |path| env_file::read(&read_text(path, MAX_FILES_SIZE).ok()?).ok();
        let on_disk: Option<Vec<_>> = self.files.iter().map(|(path, _)| as_text(path)).collect();
        let on_disk: BTreeMap<_, _> = on_disk.into_iter().flatten().flatten().collect();
        let found = self.of_files.iter().find(|(name, setting)| {
            Variable::named(name).is_some() || on_disk.get(*name) != Some(&setting.value)
        });
        found.map(|(name, _)| name)
    }

    fn name_files(&self, out: &Target, draft: &mut TableDraft) {
        let Some((_, first)) = self.files.first() else { return };
        if let Some(obstacle) = self.obstacle() {
            let message = format!(
                "{obstacle} cannot stay as `env_file` has it, so that file's variables are written out here. Look for passwords among them"
            );
            draft.note(NoteKind::Changed, first, message);
        } else if !self.of_files.is_empty() {
            let paths = self.files.iter().map(|(path, _)| text(&out.way_to(path)));
            draft.set("env_file", paths.collect::<Vec<_>>(), first);
        }
    }

    fn write_variable(
        &self,
        name: &str,
        setting: &Setting,
        names: &SecretNames,
        draft: &mut TableDraft,
    ) {
        let Setting { value, secrets, from, .. } = setting;
        let mut parts: Vec<_> = value.split(MARK).map(String::from).collect();
        if parts.iter().step_by(2).rev().skip(1).any(|before_hole| before_hole.ends_with('$')) {
            let message = format_args!(
                "{name}, since a fleet file cannot have a \"$\" just before a variable"
            );
            return draft.note(NoteKind::Dropped, from, message);
        }
        for (hole, secret) in parts.iter_mut().skip(1).step_by(2).zip(secrets) {
            let stored = names.of(secret);
            let mut message = format!("{hole} is a secret now: {}", draft.secret_command(stored));
            if stored != hole.as_str() {
                message.push_str(&format!(". It is renamed, since {hole} has several values"));
            }
            if secret.is_unset() {
                message
                    .push_str(&format!(". If it is meant to be empty, import with --var {hole}="));
            }
            draft.note(NoteKind::ToDo, from, message);
            if *value == secret_hole(hole) {
                return draft.set(key("secrets", name), stored, from);
            }
            // The variable that carries it must not replace one of the service's own.
            let is_other = |own: &Setting| {
                let is_it = own.value == secret_hole(stored) && own.secrets.first() == Some(secret);
                let is_its_source = !self.own.contains_key(stored)
                    && own.secrets.is_empty()
                    && Secret::new(stored, Some(&own.plain)) == *secret;
                !is_it && !is_its_source
            };
            *hole = stored.into();
            if self.get(stored).is_some_and(is_other) {
                hole.push_str("_SECRET");
            }
            draft.set(key("secrets", hole), stored, from);
        }
        draft.set(key("env", name), text(&parts.join(&MARK.to_string())), from);
    }
}

/// A name that stands alone has the project's value. It may be one that `${…}` cannot hold.
fn inherited(variables: &Variables, name: &str, from: &Node) -> Setting {
    let plain = variables.values.get(name).map(|it| it.replace(MARK, "")).unwrap_or_default();
    let value = if variables.holds_secret(name) { secret_hole(name) } else { plain.clone() };
    Setting::of(variables, value, plain, from)
}
