//! An image's `build`: how it is declared, and how it is read.

use std::collections::BTreeMap;

use super::shape::Shape::*;
use super::shape::{Key, Shape};
use super::source::Located;
use super::value::Value;
use crate::base::text::{is_made_of, quoted};
use crate::spec::image::is_architecture;
use crate::spec::service::MAX_LAUNCH_BYTES;

#[rustfmt::skip]
pub const SHAPE: Shape = Either(&[Text, Keys(&[
    Key("context", Text, "The folder to build, relative to this file. By default this file's own."),
    Key("dockerfile", Text, "Relative to the context. By default `Dockerfile`."),
    Key("args", Named(&Scalar), "Values for the Dockerfile's ARGs."),
    Key("target", Text, "The stage to build."),
    Key("platform", Text, "Such as \"linux/arm64\". By default that of the service's nodes."),
])]);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Build {
    pub context: String,
    /// Relative to the context.
    pub dockerfile: String,
    pub args: BTreeMap<String, String>,
    pub target: Option<String>,
    /// As `linux/ARCHITECTURE`, with any variant after that.
    pub platform: Option<String>,
}

impl Build {
    fn of(context: String) -> Self {
        let dockerfile = "Dockerfile".into();
        Self { context, dockerfile, args: BTreeMap::new(), target: None, platform: None }
    }
}

pub fn read(value: &Value) -> Result<Build, Located> {
    if !value.is_table() {
        return path(value).map(Build::of);
    }
    let table = value.table()?;
    let usual = Build::of(table.read("context", path)?.unwrap_or(".".into()));
    let args: BTreeMap<_, _> =
        table.entries("args")?.iter().map(argument).collect::<Result<_, _>>()?;
    if args.iter().map(|(name, text)| name.len() + text.len() + 2).sum::<usize>() > MAX_LAUNCH_BYTES
    {
        return Err(table.blame("args", "together they are over the limit of 128KiB"));
    }
    Ok(Build {
        context: usual.context,
        dockerfile: table.read("dockerfile", path)?.unwrap_or(usual.dockerfile),
        args,
        target: table.read("target", target)?,
        platform: table.read("platform", platform)?,
    })
}

fn path(value: &Value) -> Result<String, Located> {
    match value.string()? {
        path if path.is_empty() => Err(value.blame("the path is empty")),
        path if path.contains("://") || path.starts_with("git@") => {
            Err(value.blame("only files on this machine are built; clone or download it first"))
        }
        path => Ok(path),
    }
}

fn argument(value: &Value) -> Result<(String, String), Located> {
    let (name, text) = (value.key(), value.scalar("a string, number or boolean")?);
    if name.is_empty() || name.contains(|c: char| c == '=' || c.is_control() || c.is_whitespace()) {
        return Err(value.blame_key(format_args!("{} is not the name of an ARG", quoted(name))));
    } else if text.contains('\0') {
        return Err(value.blame("it holds a NUL character"));
    }
    Ok((name.into(), text))
}

fn target(value: &Value) -> Result<String, Located> {
    let name = value.string()?;
    if !is_made_of(&name, "-_.", 128) {
        return Err(value.blame("a stage's name is up to 128 of A-Z, a-z, 0-9 and \"-_.\""));
    }
    Ok(name)
}

fn platform(value: &Value) -> Result<String, Located> {
    let text = value.string()?;
    let parts: Vec<_> = text.split('/').collect();
    match parts[..] {
        ["linux", _] | ["linux", _, _] if parts.iter().all(|it| is_architecture(it)) => Ok(text),
        _ => Err(value.expected("a platform such as \"linux/arm64\"")),
    }
}
