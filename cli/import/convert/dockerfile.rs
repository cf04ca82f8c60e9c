//! What a Dockerfile says of the image that it would build. It is only read, never run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::import::load::source::plain;
use crate::import::load::variables::{Place, Variables, words};

/// Each stage may start as a copy of another.
const MAX_STAGES: usize = 100;
const MAX_INSTRUCTIONS: usize = 2000;

#[derive(Clone, Default)]
pub struct Stage {
    /// The image at the bottom of its `FROM` lines.
    pub base: String,
    pub exposed: Vec<String>,
    pub volumes: Vec<String>,
    /// Its `ENTRYPOINT`s and `CMD`s.
    pub command: Vec<String>,
    pub health_check: Option<String>,
    /// From a path in the context, to one in the image.
    copies: Vec<(PathBuf, PathBuf)>,
    working_dir: PathBuf,
    variables: Variables,
}

/// The word that ends one, from what follows its `<<`.
fn here_document_end(rest: &str) -> Option<&str> {
    Some(rest.trim_start_matches('-').split_whitespace().next()?.trim_matches(['"', '\'']))
}

fn instructions(text: &str) -> Vec<String> {
    let mut all = vec![String::new()];
    let mut lines = text.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#'));
    while let Some(line) = lines.next() {
        for end in line.split("<<").skip(1).filter_map(here_document_end) {
            // Without such a line it was no here-document, but perhaps a shift.
            if lines.clone().take(MAX_INSTRUCTIONS).any(|it| it == end) {
                lines.find(|it| *it == end);
            }
        }
        let continued = line.strip_suffix('\\');
        all.last_mut().into_iter().for_each(|last| last.extend([continued.unwrap_or(line), " "]));
        all.extend(continued.is_none().then(String::new));
    }
    all.truncate(MAX_INSTRUCTIONS);
    all
}

impl Stage {
    /// That of `target`, or the last.
    pub fn read(text: &str, target: Option<&str>, args: &BTreeMap<String, String>) -> Option<Self> {
        let (mut global, mut stages) = (Self::default(), Vec::<(String, Self)>::new());
        for line in instructions(text) {
            let (keyword, rest) = line.split_once(char::is_whitespace).unwrap_or_default();
            let keyword = keyword.to_uppercase();
            if keyword != "FROM" {
                let inherited = global.variables.clone();
                let stage = stages.last_mut().map_or(&mut global, |(_, stage)| stage);
                stage.follow(&keyword, rest, args, &inherited);
            } else if stages.len() < MAX_STAGES {
                let operands = global.operands(rest);
                let base = operands.first().cloned().unwrap_or_default();
                let earlier = stages.iter().find(|(name, _)| name.eq_ignore_ascii_case(&base));
                let fresh = || Self { base, working_dir: "/".into(), ..Self::default() };
                let stage = earlier.map_or_else(fresh, |(_, stage)| stage.clone());
                stages.push((operands.get(2).cloned().unwrap_or_default(), stage));
            }
        }
        let is_meant = |name: &str| target.is_none_or(|target| name.eq_ignore_ascii_case(target));
        stages.into_iter().rfind(|(name, _)| is_meant(name)).map(|(_, stage)| stage)
    }

    /// Without the flags before them.
    fn operands(&self, text: &str) -> Vec<String> {
        let all = serde_json::from_str(text).unwrap_or_else(|_| words(text).unwrap_or_default());
        let fill = |word: String| {
            let filled = self.variables.fill(&word, Place::Elsewhere).ok();
            filled.filter(|it| it.len() <= 4096).unwrap_or(word)
        };
        Vec::into_iter(all).skip_while(|word: &String| word.starts_with("--")).map(fill).collect()
    }

    fn follow(
        &mut self,
        keyword: &str,
        rest: &str,
        args: &BTreeMap<String, String>,
        global: &Variables,
    ) {
        let mut operands = self.operands(rest);
        match keyword {
            "ENV" if operands.first().is_some_and(|name| !name.contains('=')) => {
                self.variables.values.insert(operands.remove(0), operands.join(" "));
            }
            "ENV" | "ARG" => {
                for pair in &operands {
                    let (name, own) = pair.split_once('=').unzip();
                    let name = name.unwrap_or(pair);
                    let given = args.get(name).filter(|_| keyword == "ARG").map(String::as_str);
                    let value = given.or(own).or(global.values.get(name).map(String::as_str));
                    self.variables.values.extend(value.map(|value| (name.into(), value.into())));
                }
            }
            "EXPOSE" => self.exposed.extend(operands),
            "VOLUME" => self.volumes.extend(operands),
            "CMD" | "ENTRYPOINT" => self.command.extend(operands),
            "HEALTHCHECK" => self.health_check = Some(operands.join(" ")),
            "WORKDIR" => self.working_dir = plain(&self.working_dir.join(operands.concat())),
            "COPY" | "ADD" if !rest.contains("--from") => {
                let to = plain(&self.working_dir.join(operands.pop().unwrap_or_default()));
                let from =
                    operands.iter().map(|from| plain(Path::new(from.trim_start_matches('/'))));
                self.copies.extend(from.map(|from| (from, to.clone())));
            }
            _ => {}
        }
    }

    /// Whether the image has that file or folder of its context at that place.
    pub fn has_copy(&self, in_context: &Path, is_file: bool, at: &Path) -> bool {
        self.copies.iter().any(|(from, to)| {
            let is_put_in_folder = || in_context.file_name().is_some_and(|it| to.join(it) == at);
            in_context.strip_prefix(from).is_ok_and(|rest| to.join(rest) == at)
                || (is_file && in_context == from && is_put_in_folder())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stage_has_what_it_inherits_and_nothing_of_the_others() {
        let text = "ARG BASE=node\nFROM --platform=x $BASE:22 as Base\nARG PORT=80\nWORKDIR /code\n\
                    copy --chown=1 src ./src\nFROM base AS dev\nEXPOSE $PORT \\\n# why\n 9229\n\
                    VOLUME [\"/data\"]\nFROM nginx\nCOPY --from=dev /code /code\n";
        let args = [("PORT".into(), "3000".into())].into();
        let dev = Stage::read(text, Some("dev"), &args).unwrap();
        assert_eq!(
            [&dev.base, &dev.exposed.join(" "), &dev.volumes[0]],
            ["node:22", "3000 9229", "/data"]
        );
        let has = |stage: &Stage, at: &str| stage.has_copy("src/a".as_ref(), false, at.as_ref());
        assert!(has(&dev, "/code/src/a") && !has(&dev, "/code/a"));
        let script = "FROM python\nRUN python - <<-'END'\nfrom os import path\nEND\nEXPOSE 80\n";
        let scripted = Stage::read(script, None, &args).unwrap();
        assert_eq!([&scripted.base, &scripted.exposed[0]], ["python", "80"]);
        let last = Stage::read(text, None, &args).unwrap();
        assert!(last.base == "nginx" && last.exposed.is_empty() && !has(&last, "/code/src/a"));
    }
}
