//! `environment` and `env_file`: as variables, and as secrets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use shared::base::text::joined;
use shared::fleet_file::{FileError, env_file};
use shared::spec::secret::{MAX_FILES_SIZE, is_secret};
use shared::spec::template::Variable;

use super::Target;
use super::draft::{NoteKind, TableDraft, key, text};
use crate::import::load::node::Node;
use crate::import::load::source::{read_text, read_variables};
use crate::import::load::variables::{MARK, Place, Variables, secret_hole};

struct Setting {
    /// With holes for its secrets.
    value: String,
    /// As Compose would give it.
    plain: String,
    from: Node,
}

type Settings = BTreeMap<String, Setting>;

/// A service's variables, with the files that they came from.
#[derive(Default)]
pub struct Environment {
    files: Vec<(PathBuf, Node)>,
    of_files: Settings,
    own: Settings,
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
        Ok(Self {
            value: fill(Place::of_variable(name))?,
            plain: fill(Place::Elsewhere)?,
            from: from.clone(),
        })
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
            let setting = match variables.0.contains_key(name) {
                _ if !node.is_null() => Setting::new(variables, name, node.raw()?, node)?,
                true => inherited(variables, name, node),
                false => {
                    unset.extend((!all.of_files.contains_key(name)).then_some(name));
                    continue;
                }
            };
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

    fn read_file(&mut self, node: &Node, draft: &mut TableDraft) -> Result<(), FileError> {
        let named = node.get("path").unwrap_or(node);
        let path = named.path()?;
        if !path.is_file() {
            if node.flag_at("required")? != Some(false) {
                let message = format!(
                    "`env_file` {}, which is not there. Make it, and import again",
                    named.text()?
                );
                draft.note(NoteKind::Dropped, node, message);
            }
            return Ok(());
        }
        let is_raw = node.text_at("format")?.is_some_and(|it| it == "raw");
        // An entry can refer to those before it, unless the project has that name too.
        let project = &*node.position.source.variables;
        let mut known = Variables(
            self.of_files.iter().map(|(name, it)| (name.clone(), it.plain.clone())).collect(),
        );
        known.0.extend(project.0.clone());
        for (name, value) in if is_raw { read_raw(&path) } else { read_variables(&path) }? {
            let setting = match value {
                Some(value) => Setting::new(&known, &name, &value.replace(MARK, ""), node)?,
                None if project.0.contains_key(&name) => inherited(project, &name, node),
                None => continue,
            };
            if !project.0.contains_key(&name) {
                known.0.insert(name.clone(), setting.plain.clone());
            }
            self.of_files.insert(name, setting);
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

    pub fn write(&self, main_port: Option<u16>, out: &Target, draft: &mut TableDraft) {
        let of_files = self.of_files.iter().filter(|(name, _)| !self.own.contains_key(*name));
        let is_written_out = !self.name_files(out, draft);
        for (name, setting) in self.own.iter().chain(of_files.filter(|_| is_written_out)) {
            let Setting { value, plain, from } = setting;
            let is_as_given = match Variable::named(name) {
                None if !self.own.contains_key(name)
                    && is_secret(name, plain)
                    && !value.contains(MARK) =>
                {
                    write_variable(name, &secret_hole(name), from, draft);
                    continue;
                }
                None => {
                    write_variable(name, value, from, draft);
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

    /// Unless a fleet file would read them otherwise than Compose.
    fn name_files(&self, out: &Target, draft: &mut TableDraft) -> bool {
        let Some((_, first)) = self.files.first() else { return true };
        let as_text = |path| env_file::read(&read_text(path, MAX_FILES_SIZE).ok()?).ok();
        let on_disk: Option<Vec<_>> = self.files.iter().map(|(path, _)| as_text(path)).collect();
        let on_disk: BTreeMap<_, _> = on_disk.into_iter().flatten().flatten().collect();
        let obstacle = self.of_files.iter().find(|(name, setting)| {
            Variable::named(name).is_some() || on_disk.get(*name) != Some(&setting.value)
        });
        if let Some((obstacle, _)) = obstacle {
            let message = format!(
                "{obstacle} cannot stay as `env_file` has it, so that file's variables are written out here. Look for passwords among them"
            );
            draft.note(NoteKind::Changed, first, message);
        } else if !on_disk.is_empty() {
            let paths = self.files.iter().map(|(path, _)| text(&out.way_to(path)));
            draft.set("env_file", paths.collect::<Vec<_>>(), first);
        }
        obstacle.is_none()
    }
}

/// A name that stands alone has the project's value. It may be one that `${…}` cannot hold.
fn inherited(variables: &Variables, name: &str, from: &Node) -> Setting {
    let plain = variables.0.get(name).map(|it| it.replace(MARK, "")).unwrap_or_default();
    let value = if is_secret(name, &plain) { secret_hole(name) } else { plain.clone() };
    Setting { value, plain, from: from.clone() }
}

fn write_variable(name: &str, value: &str, from: &Node, draft: &mut TableDraft) {
    let parts: Vec<_> = value.split(MARK).collect();
    if parts.iter().step_by(2).rev().skip(1).any(|before_hole| before_hole.ends_with('$')) {
        let message =
            format_args!("{name}, since a fleet file cannot have a \"$\" just before a variable");
        return draft.note(NoteKind::Dropped, from, message);
    }
    for &secret in parts.iter().skip(1).step_by(2) {
        let mut message = format!("{secret} is a secret now: {}", draft.secret_command(secret));
        let is_unset = from.raw().is_ok_and(|it| it.contains(secret))
            && !from.position.source.variables.0.contains_key(secret);
        message.extend(
            is_unset.then(|| format!(". If it is meant to be empty, import with --var {secret}=")),
        );
        draft.note(NoteKind::ToDo, from, message);
        if value == secret_hole(secret) {
            return draft.set(key("secrets", name), secret, from);
        }
        draft.set(key("secrets", secret), secret, from);
    }
    draft.set(key("env", name), text(value), from);
}
