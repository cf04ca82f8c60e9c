//! Settings as the coordinator reads them. No provider is called here.

use config::{Config, File, FileFormat};
use tidewall_providers::{AwsEnvironment, Settings, open_in};

use crate::support::assert_fails;

fn read(table: &str) -> Result<Settings, String> {
    let file = File::from_str(&format!("[groups.web]\n{table}"), FileFormat::Toml);
    let config = Config::builder().add_source(file).build().unwrap();
    let settings = config.get("groups.web").map_err(|error| error.to_string())?;
    open_in(&settings, AwsEnvironment::default()).map_err(|error| format!("{error:#}"))?;
    Ok(settings)
}

#[test]
fn each_provider_is_read_from_its_table() {
    let command = vec!["Pool".to_owned(), "-v".to_owned()];
    let table = "provider = 'command'\ncommand = ['Pool', '-v']";
    assert_eq!(read(table), Ok(Settings::Command { command }));
    assert_eq!(read("provider = 'local'\ndir = 'd'"), Ok(Settings::Local { dir: "d".into() }));
    let region = "eu-west-1".to_owned();
    assert_eq!(
        read("provider = 'aws'\nregion = 'eu-west-1'"),
        Ok(Settings::Aws { region, auto_scaling_group: None, endpoint: None, profile: None })
    );
}

#[test]
fn mistakes_are_named() {
    let aws = |more| format!("provider = 'aws'\nregion = 'eu-west-1'\n{more}");
    for (table, error) in [
        ("provider = 'gcp'".into(), "unknown variant `gcp`"),
        ("provider = 'command'\ncommand = []".into(), "names no program"),
        ("provider = 'local'\ndir = ''".into(), "`dir` is empty"),
        ("provider = 'aws'".into(), "region"),
        ("provider = 'aws'\nregion = 'EU West'".into(), "is not a region"),
        (aws("zone = 'a'"), "unknown field `zone`"),
        (aws("auto_scaling_group = ''"), "`auto_scaling_group` is \"\""),
        (aws("endpoint = 'localhost:1'"), "not a URL"),
        (aws("endpoint = 'http://me:hush@localhost'"), "cannot have a user"),
    ] {
        assert!(!assert_fails(read(&table), error).contains("hush"));
    }
}
