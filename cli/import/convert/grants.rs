//! A service's `secrets` and `configs`, as files.

use shared::fleet_file::FileError;

use super::Target;
use super::draft::{NoteKind, TableDraft, key, table, text};
use crate::import::load::forms::granted;
use crate::import::load::node::Node;

pub fn write(
    service: &Node,
    root: &Node,
    out: &Target,
    draft: &mut TableDraft,
) -> Result<(), FileError> {
    for kind in ["secrets", "configs"] {
        for node in service.items_at(kind) {
            let (name, target) = granted(kind, node)?;
            let definition = root.get(kind).and_then(|all| all.get(&name));
            let part = |key| definition.and_then(|it| it.get(key));
            let mut file = part("file").map(Node::path).transpose()?;
            if let Some(content) = part("content").filter(|_| kind == "configs") {
                file = Some(draft.attach(out, &name, content.text()?));
                super::program::note_secrets(std::slice::from_ref(content), "a file", draft);
            }
            let (at, file) = (key("files", &target), file.map(|file| out.way_to(&file)));
            match file {
                Some(file) if kind == "configs" => draft.set(at, text(&file), node),
                _ => {
                    draft.set(at, table([("secret", text(&name))]), node);
                    let variable = part("environment").map(Node::text).transpose()?;
                    let flag = file.map(|file| format!(" --file {file}")).unwrap_or_default();
                    let value =
                        variable.map(|it| format!(", to the value of {it}")).unwrap_or_default();
                    let message =
                        format!("{}{value}", draft.secret_command(&format!("{name}{flag}")));
                    draft.note(NoteKind::ToDo, node, message);
                }
            }
            if ["uid", "gid", "mode"].iter().any(|key| node.get(key).is_some()) {
                let message = format!("every user in the container can read {name}");
                draft.note(NoteKind::Changed, node, message);
            }
        }
    }
    Ok(())
}
