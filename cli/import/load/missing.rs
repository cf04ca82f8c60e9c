//! The variables that have no value: all at once, so that one more run is enough.

use std::collections::BTreeMap;

use shared::base::text::{joined, printable};
use shared::fleet_file::FileError;
use shared::spec::image::ImageName;

use super::node::Node;
use super::source::Position;
use super::variables::{Place, Unset, looks_secret};

#[derive(Default)]
pub struct Missing {
    /// Each with where it is first used, and what the file says of it.
    needed: BTreeMap<String, (Position, String)>,
    pub left_empty: BTreeMap<String, Position>,
}

impl Missing {
    /// `path` leads from a service, or from the top of the file.
    pub fn search(&mut self, node: &Node, path: &[&str]) -> Result<(), FileError> {
        let variables = &node.position.source.variables;
        // A name that stands alone has the project's value.
        match path {
            ["environment", name] if variables.holds_secret(name) && node.is_null() => {}
            ["environment", name] | ["build", "args", name] if node.is_null() => {
                self.add(variables.unset_within(name, Place::Elsewhere), false, node);
            }
            _ => {}
        }
        let Ok(text) = node.raw() else {
            for (key, node) in node.entries().iter().filter(|(key, _)| !key.starts_with("x-")) {
                self.search(node, &[path, &[key]].concat())?;
            }
            let items = node.children().filter(|_| !node.is_map());
            return items.into_iter().try_for_each(|item| self.search(item, path));
        };
        let is_path = matches!(
            path,
            ["volumes" | "env_file" | "include" | "extends" | "devices", ..]
                | ["build", "context" | "dockerfile"]
                | ["secrets" | "configs", _, "file"]
        );
        let place = match path {
            ["environment", name] => Place::of_variable(name),
            _ if is_path => Place::Path,
            _ => Place::Elsewhere,
        };
        let (filled, unset) = variables.trace(text, place).map_err(|why| node.error(why))?;
        // Without its variables, such a value is no value, or means something else.
        let is_spoilt = match path {
            ["image"] => filled.parse::<ImageName>().is_err(),
            ["ports" | "expose", ..] => true,
            [.., "labels", name] => name.ends_with(".rule"),
            _ => is_path,
        };
        self.add(unset, is_spoilt, node);
        Ok(())
    }

    fn add(&mut self, unset: Vec<Unset>, is_spoilt: bool, node: &Node) {
        for Unset { name, demand } in unset {
            let position = node.position.clone();
            if demand.is_some() || is_spoilt || looks_secret(&name) {
                self.needed.entry(name).or_insert((position, demand.unwrap_or_default()));
            } else {
                self.left_empty.entry(name).or_insert(position);
            }
        }
    }

    pub fn has_needed(&self) -> bool {
        !self.needed.is_empty()
    }

    pub fn refuse_needed(&self) -> Result<(), FileError> {
        let Some((first, (position, _))) = self.needed.first_key_value() else { return Ok(()) };
        let entry = |(name, (at, demand)): (&String, &(Position, String))| {
            let demand = if demand.is_empty() { demand.clone() } else { format!(": {demand}") };
            format!("${{{name}}} ({}:{}{})", at.source.file.display(), at.line, printable(&demand))
        };
        Err(position.error(format_args!(
            "no value for {}. Set each in .env, or pass it as in --var {first}=VALUE",
            joined(self.needed.iter().map(entry), ", ")
        )))
    }
}
