//! `${var.NAME}` in any string, and `${NAME}` in commands and the environment.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::{MAX_FILE_SIZE, Vars};
use crate::base::text::{Invalid, nearest, quoted};
use crate::invalid;
use crate::spec::service::MAX_LAUNCH_BYTES;
use crate::spec::template::{Hole, Template, Variable};

/// A service's variables, which `${NAME}` may refer to.
pub type Names<'a> = BTreeMap<String, Name<'a>>;

pub enum Name<'a> {
    /// An `env` entry, which may refer to others.
    Written(&'a str),
    Fixed(Template),
}

/// Bounds the work for entries that refer to each other, and ends cycles.
const MAX_REFERENCES: usize = 1000;
const MAX_DEPTH: usize = 16;

enum TextPiece<'a> {
    Text(Cow<'a, str>),
    Name(&'a str),
}

/// Splits `text`; `--var` values come back as text, so they are never expanded again.
fn pieces<'a>(mut text: &'a str, vars: &'a Vars) -> Result<Vec<TextPiece<'a>>, Invalid> {
    let mut pieces = Vec::new();
    while let Some((before, after)) = text.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            pieces.extend([TextPiece::Text(before.into()), TextPiece::Text("${".into())]);
            text = after;
            continue;
        }
        let (name, rest) = after.split_once('}').ok_or_else(|| {
            invalid!("a \"${{\" is never closed; write \"$${{\" for the text itself")
        })?;
        pieces.push(TextPiece::Text(before.into()));
        pieces.push(match name.strip_prefix("var.") {
            Some(var) if var.strip_suffix("|url").is_some_and(|it| !it.contains('|')) => {
                let unfiltered = format!("${{{}}}", &name[..name.len() - "|url".len()]);
                TextPiece::Text(crate::base::url::encode(&plain(&unfiltered, vars)?).into())
            }
            Some(var) => TextPiece::Text(vars.get(var).map(Cow::from).ok_or_else(|| {
                invalid!(
                    "{} has no value; pass --var {}=VALUE",
                    reference(name),
                    var.escape_debug()
                )
            })?),
            None => TextPiece::Name(name),
        });
        text = rest;
    }
    pieces.push(TextPiece::Text(text.into()));
    Ok(pieces)
}

fn reference(name: &str) -> String {
    quoted(&format!("${{{name}}}"))
}

pub fn plain(text: &str, vars: &Vars) -> Result<String, Invalid> {
    let mut filled = String::new();
    for piece in pieces(text, vars)? {
        match piece {
            TextPiece::Text(text) => filled.push_str(&text),
            TextPiece::Name(name) => {
                return Err(invalid!(
                    "{} is unknown here: only ${{var.NAME}} works outside `command` and `env`; \
                     write \"$${{\" for the text itself",
                    reference(name)
                ));
            }
        }
        if filled.len() as u64 > MAX_FILE_SIZE.0 {
            return Err(invalid!("with its variables, it is over the limit of {MAX_FILE_SIZE}"));
        }
    }
    Ok(filled)
}

pub fn template(text: &str, vars: &Vars, names: &Names) -> Result<Template, Invalid> {
    let mut expansion = Expansion { vars, names, template: Template::default(), references: 0 };
    expansion.expand(text, 0)?;
    Ok(expansion.template)
}

struct Expansion<'a> {
    vars: &'a Vars,
    names: &'a Names<'a>,
    template: Template,
    references: usize,
}

impl Expansion<'_> {
    fn expand(&mut self, text: &str, depth: usize) -> Result<(), Invalid> {
        for piece in pieces(text, self.vars)? {
            match piece {
                TextPiece::Text(text) => self.template.push_text(&text),
                TextPiece::Name(name) => self.refer(name, depth)?,
            }
            if self.template.size() > MAX_LAUNCH_BYTES {
                return Err(invalid!("it is over the limit of 128KiB"));
            }
        }
        Ok(())
    }

    fn refer(&mut self, name: &str, depth: usize) -> Result<(), Invalid> {
        self.references += 1;
        if self.references > MAX_REFERENCES {
            return Err(invalid!("it refers to variables more than {MAX_REFERENCES} times"));
        }
        if let Some((name, filter)) = name.split_once('|') {
            if filter != "url" {
                return Err(invalid!("{} is not a filter; the only one is `url`", quoted(filter)));
            }
            let outer = std::mem::take(&mut self.template);
            self.refer(name, depth)?;
            let inner = std::mem::replace(&mut self.template, outer);
            self.template.append(&inner.url_encoded());
            return Ok(());
        }
        if let Some(variable) = Variable::named(name) {
            self.template.append(&Hole::Variable(variable).into());
            return Ok(());
        }
        match self.names.get(name) {
            Some(_) if depth == MAX_DEPTH => Err(invalid!(
                "{} is defined in terms of itself; the node's own variables cannot be referred to",
                reference(name)
            )),
            Some(Name::Written(text)) => self.expand(text, depth + 1),
            Some(Name::Fixed(text)) => {
                self.template.append(text);
                Ok(())
            }
            None if name.ends_with("_HOST") || name.ends_with("_PORT") => Err(invalid!(
                "{} is not one of the replica's variables; `uses` gives it the address of a service. \
                 Write \"$${{\" to pass \"${{\" to the program",
                reference(name)
            )),
            None => {
                let known = Variable::ALL.map(Variable::name).into_iter();
                let nearest = nearest(name, known.chain(self.names.keys().map(String::as_str)));
                Err(invalid!(
                    "{} is not one of the replica's variables{}. Write \"$${{\" \
                     to pass \"${{\" to the program",
                    reference(name),
                    nearest
                        .map(|it| format!("; the nearest is {}", reference(it)))
                        .unwrap_or_default()
                ))
            }
        }
    }
}
