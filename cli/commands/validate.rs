//! `tidewall validate`.

use serde_json::json;
use shared::base::text::{counted, joined};

use crate::failure::Failure;
use crate::flags::FileFlags;
use crate::input;
use crate::output::Output;

pub fn run(flags: &FileFlags, output: Output) -> Result<(), Failure> {
    let (file, _) = input::load(&flags.file, &flags.vars)?;
    let names = match file.services.len() {
        1..=10 => format!(" ({})", joined(file.services.iter().map(|spec| &spec.name), ", ")),
        _ => String::new(),
    };
    let services = counted(file.services.len(), "service");
    output.say(format_args!(
        "{} is valid: project {}, {services}{names}",
        flags.file.display(),
        file.project
    ));
    let mut document = json!(file);
    document["valid"] = json!(true);
    output.document(&document);
    Ok(())
}
