//! An image's own `HEALTHCHECK`.

use serde::Deserialize;
use serde_json::Value;

/// From the image's `Config`. `None` if it has no check, or has switched off that of its base.
pub fn command(config: &Value) -> Option<Vec<String>> {
    let words = |list: &Value| Vec::<String>::deserialize(list).ok().filter(|it| !it.is_empty());
    let test = words(&config["Healthcheck"]["Test"])?;
    let (kind, rest) = test.split_first().filter(|(_, rest)| !rest.is_empty())?;
    let shell = match kind.as_str() {
        "CMD" => Vec::new(),
        "CMD-SHELL" => words(&config["Shell"]).unwrap_or(vec!["/bin/sh".into(), "-c".into()]),
        _ => return None,
    };
    Some([&shell, rest].concat())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn each_form_of_a_check_gives_its_command() {
        let command = |test: Value, shell: Value| {
            super::command(&json!({ "Healthcheck": { "Test": test }, "Shell": shell }))
                .map(|words| words.join("|"))
        };
        let bash = || json!(["bash", "-ec"]);
        assert_eq!(command(json!(["CMD", "a", "b"]), bash()).unwrap(), "a|b");
        assert_eq!(command(json!(["CMD-SHELL", "a b"]), Value::Null).unwrap(), "/bin/sh|-c|a b");
        assert_eq!(command(json!(["CMD-SHELL", "a b"]), bash()).unwrap(), "bash|-ec|a b");
        for none in [json!(["NONE"]), json!(["CMD"]), json!([]), json!(7), Value::Null] {
            assert_eq!(command(none, bash()), None);
        }
    }
}
