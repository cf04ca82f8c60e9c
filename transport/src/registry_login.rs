//! The login that Docker's own settings have for a registry, such as from a credential helper.

use std::time::Duration;

use docker_credential::{CredentialRetrievalError as Error, DockerCredential};
use shared::spec::image::ImageName;

const HELPER_PATIENCE: Duration = Duration::from_secs(20);

/// As `USER:PASSWORD`. It is asked for each time, since some last only hours.
pub async fn find(image: &ImageName) -> Option<String> {
    let server = match image.registry() {
        "docker.io" => "https://index.docker.io/v1/",
        other => other,
    }
    .to_owned();
    let ask = tokio::task::spawn_blocking(move || docker_credential::get_credential(&server));
    match tokio::time::timeout(HELPER_PATIENCE, ask).await.ok()?.ok()? {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            return Some(format!("{user}:{password}"));
        }
        // What it has printed may hold a password.
        Err(Error::HelperFailure { helper, .. }) => {
            tracing::warn!("{helper} has no login for {}", image.registry())
        }
        Ok(DockerCredential::IdentityToken(_)) | Err(_) => {}
    }
    None
}
