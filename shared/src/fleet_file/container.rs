//! The keys of a container: how they are declared, and how they are read.

use super::interpolate::Names;
use super::shape::Shape::*;
use super::shape::{Key, WORDS};
use super::source::Located;
use super::value::{Table, Value};
use super::{Attachments, ImageFile, ShippedImage, build, command, placement, sandbox};
use crate::spec::container::{Container, ContainerOptions};
use crate::spec::image::Image;
use crate::spec::service::Role;
use crate::spec::template::Template;

/// Services and jobs take them all, and each needs an `image`.
#[rustfmt::skip]
pub const KEYS: &[Key] = &[
    Key("image", Either(&[Text, Keys(&[
        Key("name", Text, "An image in a registry."),
        Key("login", Text, "A secret that holds USER:PASSWORD for that registry."),
        Key("local", Text, "An image in this machine's Docker, to ship."),
        Key("archive", Text, "A file that `docker save` wrote, to ship."),
        Key("build", build::SHAPE, "A folder to build with this machine's Docker, and to ship."),
    ])]), "A container image. `command` then replaces its CMD."),
    Key("user", Scalar, "Replaces the image's USER."),
    Key("entrypoint", WORDS, "Replaces the image's ENTRYPOINT."),
    Key("init", Flag, "Runs the container's program under Docker's own process 1."),
];

fn options(table: &Table, names: &Names) -> Result<ContainerOptions<Template>, Located> {
    Ok(ContainerOptions {
        user: table.read("user", Value::amount)?,
        entrypoint: table.read("entrypoint", |value| command::read(value, names))?,
        init: table.read("init", Value::boolean)?.unwrap_or(false),
        sandbox: sandbox::read(table)?,
    })
}

/// The table's container, if it has an `image`, and that image if it is shipped. `port` is the one
/// inside the container, if the table names one.
pub fn read(
    table: &Table,
    names: &Names,
    (role, port): (Role, Option<u16>),
    attachments: &mut dyn Attachments,
) -> Result<(Option<Container>, Option<ShippedImage>), Located> {
    let Some((image, shipped)) = table.read("image", |value| image(value, table, attachments))?
    else {
        // Only a service has `scratch`, so it is declared among a service's keys.
        let mut keys =
            KEYS.iter().chain(sandbox::KEYS).map(|Key(name, ..)| *name).chain(["scratch"]);
        return match keys.find(|key| table.get(key).is_some()) {
            Some(key) => Err(table.blame(key, "this needs an `image`")),
            None => Ok((None, None)),
        };
    };
    if table.get("artifact").is_some() {
        return Err(table.blame("artifact", "an image has no artifact; `files` adds to it"));
    }
    let options = options(table, names)?;
    let exposed = shipped.as_ref().and_then(|it| it.declared.port);
    let exposed = exposed.filter(|_| role == Role::Server && !options.uses_host_network());
    let container = Container { image, port: port.or(exposed), options };
    Ok((Some(container), shipped))
}

fn image(
    value: &Value,
    service: &Table,
    attachments: &mut dyn Attachments,
) -> Result<(Image, Option<ShippedImage>), Located> {
    let registry = |name, login| Ok((Image::Registry { name, digest: None, login }, None));
    if !value.is_table() {
        return registry(value.parsed()?, None);
    }
    let table = value.table()?;
    let login = table.read("login", Value::parsed)?;
    let file = match ["name", "local", "archive", "build"].map(|key| table.get(key)) {
        [Some(name), None, None, None] => return registry(name.parsed()?, login),
        [None, Some(name), None, None] if login.is_none() => ImageFile::Local(name.parsed()?),
        [None, None, Some(path), None] if login.is_none() => ImageFile::Archive(path.string()?),
        [None, None, None, Some(recipe)] if login.is_none() => {
            ImageFile::Build(build::read(&recipe)?, placement::placement(service)?)
        }
        _ => {
            let choice = "give one of `name` (with any `login`), `build`, `local` and `archive`";
            return Err(value.blame(choice));
        }
    };
    let shipped = attachments.image(&file).map_err(|problem| value.blame(problem))?;
    Ok((Image::Shipped { id: shipped.id, layers: shipped.layers.clone() }, Some(shipped)))
}
