//! Copies a volume to another node, sending only what differs. The coordinator joins three calls:
//!
//! the target's sums → the source's changes → the target, which applies them and reads all back

mod frames;
mod pipe;
mod receive;
mod scan;

use std::path::PathBuf;

use actix_web::HttpResponse;
use actix_web::web::{self, Data, Json, Payload, Query};
use anyhow::ensure;
use shared::wire::workload::{Copied, VolumeQuery};
use shared::wire::{Problem, ProblemCode};
use tokio::sync::Mutex;
use transport::server::Answer;

use crate::api::Shared;
use crate::volumes;

/// A copy that was cut off may still be writing when the next one begins.
static WRITING: Mutex<()> = Mutex::const_new(());

pub async fn sums(shared: Data<Shared>, Query(query): Query<VolumeQuery>) -> HttpResponse {
    drop(WRITING.lock().await);
    let folder = volumes::folder_of(&shared.dir, &query.volume);
    pipe::respond(move |out| scan::write_sums(&folder, out))
}

pub async fn changes(
    shared: Data<Shared>,
    Query(query): Query<VolumeQuery>,
    body: Payload,
) -> Answer<HttpResponse> {
    let theirs = pipe::consume(body, |input| scan::read_sums(input)).await;
    let theirs = theirs.map_err(|error| Problem::new(ProblemCode::BadRequest, error))?;
    let folder = volumes::folder_of(&shared.dir, &query.volume);
    Ok(pipe::respond(move |out| {
        ensure!(folder.exists(), "the source has no folder {}", folder.display());
        scan::write_changes(&folder, &theirs, out)
    }))
}

pub async fn put(
    shared: Data<Shared>,
    Query(query): Query<VolumeQuery>,
    body: Payload,
) -> Answer<Json<Copied>> {
    let turn = WRITING.lock().await;
    let folder = unused_folder(&shared, query).await?;
    let copied = pipe::consume(body, move |input| {
        let _turn = turn;
        receive::apply(&folder, input)
    });
    Ok(Json(copied.await.map_err(|error| Problem::new(ProblemCode::Storage, error))?))
}

async fn unused_folder(shared: &Shared, query: VolumeQuery) -> Result<PathBuf, Problem> {
    let (VolumeQuery { volume: id, epoch }, set) = (query, shared.wanted.borrow().clone());
    set.ok_or_else(|| Problem::new(ProblemCode::Unavailable, "the node has no orders yet"))?
        .admit_copy(&id, epoch)?;
    let dir = shared.dir.clone();
    let created = web::block(move || volumes::create(&dir, &id)).await;
    created.map_err(Into::into).flatten().map_err(|error| Problem::new(ProblemCode::Storage, error))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
    use std::path::Path;

    use super::frames::CHUNK_BYTES;
    use super::{receive, scan};

    fn changes(from: &Path, to: &Path) -> Vec<u8> {
        let (mut sums, mut changes) = (Vec::new(), Vec::new());
        scan::write_sums(to, &mut sums).unwrap();
        scan::write_changes(from, &scan::read_sums(&mut &sums[..]).unwrap(), &mut changes).unwrap();
        changes
    }

    #[test]
    fn a_second_pass_sends_only_what_changed_and_leaves_an_equal_tree() {
        let [from, to, outside] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let (from, to, outside) = (from.path(), to.path(), outside.path());
        let copy = || receive::apply(to, &mut &changes(from, to)[..]).unwrap().sent.0 as usize;
        let mut big = vec![7; 3 * CHUNK_BYTES + 5];
        fs::write(from.join("big"), &big).unwrap();
        fs::File::create(from.join("sparse")).unwrap().set_len(50 << 20).unwrap();
        fs::create_dir_all(from.join("gone/deep")).unwrap();
        symlink(outside, from.join("turns")).unwrap();
        assert_eq!(copy(), big.len());
        assert!(fs::metadata(to.join("sparse")).unwrap().blocks() < 100);

        big[CHUNK_BYTES..2 * CHUNK_BYTES].fill(0);
        fs::write(from.join("big"), &big).unwrap();
        fs::set_permissions(from.join("big"), fs::Permissions::from_mode(0o440)).unwrap();
        fs::remove_dir_all(from.join("gone")).unwrap();
        fs::remove_file(from.join("turns")).unwrap();
        fs::create_dir(from.join("turns")).unwrap();
        fs::write(from.join("turns/a\nb"), "xy").unwrap();
        assert_eq!(copy(), CHUNK_BYTES + 2);
        assert_eq!(fs::read(to.join("big")).unwrap(), big);
        let facts =
            |root: &Path| fs::metadata(root.join("big")).map(|it| (it.mode(), it.mtime_nsec()));
        assert_eq!(facts(to).unwrap(), facts(from).unwrap());
        assert!(!to.join("gone").exists() && to.join("turns/a\nb").exists());
        assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
    }

    #[test]
    fn any_stream_gives_an_error_or_a_copy_and_writes_only_in_the_volume() {
        let [from, outer] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::create_dir(from.path().join("folder")).unwrap();
        fs::write(from.path().join("folder/file"), "precious").unwrap();
        symlink("..", from.path().join("link")).unwrap();
        let (to, mut sums) = (outer.path().join("volume"), Vec::new());
        scan::write_sums(from.path(), &mut sums).unwrap();
        fs::create_dir(&to).unwrap();
        kit::mutation::feed(&[sums], 3000, |mut sums| scan::read_sums(&mut sums).is_ok());
        kit::mutation::feed(&[changes(from.path(), &to)], 1000, |mut stream| {
            let is_taken = receive::apply(&to, &mut stream).is_ok();
            assert_eq!(fs::read_dir(outer.path()).unwrap().count(), 1);
            transport::disk::remove_tree(&to).and_then(|()| Ok(fs::create_dir(&to)?)).unwrap();
            is_taken
        });
        let endless = &mut std::io::BufReader::new(std::io::repeat(b' '));
        assert!(receive::apply(&to, endless).is_err() && scan::read_sums(endless).is_err());
    }

    #[test]
    fn a_stream_that_is_cut_damaged_or_leads_outside_is_refused() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::write(from.path().join("zz"), "precious").unwrap();
        let whole = String::from_utf8(changes(from.path(), to.path())).unwrap();
        let refusal = |stream: &str| {
            format!("{:#}", receive::apply(to.path(), &mut stream.as_bytes()).unwrap_err())
        };
        assert!(refusal(&whole[..whole.rfind("{\"end").unwrap()]).contains("cut off"));
        assert!(
            refusal(&whole.replace("precious", "precioux")).contains("differs from the source")
        );
        assert!(refusal(&whole.replace("\"7a7a\"", "\"2e2e2f7a\"")).contains("outside"));
    }
}
