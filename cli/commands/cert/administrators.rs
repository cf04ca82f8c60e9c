//! Administrators' certificates.

use serde_json::json;
use shared::base::ids::TokenName;
use shared::base::text::printable;
use shared::wire::credentials::{Administrator, FIRST_ADMINISTRATOR};
use transport::routes::coordinator::{ListAdministrators, RevokeAdministrator};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::output::table::table;

pub async fn list(connection: &Connection, output: Output) -> Result<(), Failure> {
    let administrators = connection.execute(ListAdministrators::request()).await?;
    let row = |it: &Administrator| {
        let [expiry, revocation] =
            [it.expires_at, it.revoked_at].map(|at| at.map_or("-".into(), |at| at.to_string()));
        let expiry = if it.name == FIRST_ADMINISTRATOR { "renews itself".into() } else { expiry };
        vec![printable(&it.name), expiry, revocation]
    };
    let rows = administrators.iter().map(row).collect();
    output.say(table(&["ADMINISTRATOR", "EXPIRES", "LAST REVOKED"], rows));
    output.document(&json!({ "administrators": administrators }));
    Ok(())
}

pub async fn revoke(
    connection: &Connection,
    name: TokenName,
    output: Output,
) -> Result<(), Failure> {
    connection.execute(RevokeAdministrator::request(&name.to_string())).await?;
    output.say(format_args!(
        "The certificates of {name} no longer work, nor do the tokens made with them."
    ));
    if name.as_str() == FIRST_ADMINISTRATOR {
        output
            .say("New ones are in the coordinator's state folder; copy those where you need them.");
    }
    output.document(&json!({ "revoked": name }));
    Ok(())
}
