//! The files on the pages of calls and approvals, and the route from which a session gets their content.

use std::collections::HashSet;

use axum::{
    http::HeaderValue,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use url::form_urlencoded::Serializer;

use crate::{
    console::{fields::FormFields, request::PageRequest},
    envelope::Failure,
    file_info::{self, FileInfo, distinct_ids},
    files::unless_missing,
    http::{download, request::Path},
    json::JsonView,
    principal::Principal,
    trust::Caller,
};

/// A list shows at most this many images, of at most this size. The others are only offered as downloads.
const MAX_IMAGES: usize = 12;
const MAX_IMAGE_BYTES: u64 = 10 << 20;

/// A row of the `file_list` macro.
#[derive(Serialize)]
pub struct ListedFile {
    id: String,
    /// Of a file that the arguments name and that is gone, only the id is known.
    info: Option<FileInfo>,
    /// It is `None` if the file is no longer kept.
    href: Option<String>,
    is_previewed: bool,
}

/// The files of one call.
#[derive(Serialize)]
pub struct ShownFiles {
    given: Vec<ListedFile>,
    produced: Vec<ListedFile>,
}

/// Sends a file under the rights of `GET /files/{id}`. A link can set no header, so the query names the end user.
pub async fn content(request: PageRequest, Path(id): Path<String>, query: FormFields) -> Response {
    let (gateway, caller) = (&request.gateway, &request.caller);
    let response = async {
        let named = query.given("on_behalf_of");
        let file = gateway.files.readable(caller, as_user(caller, named), &id).await;
        let file = file.or_else(|failure| caller.acting_for(named).and(Err(failure)))?;
        download::attachment(gateway, caller, file).await
    };
    match response.await {
        // Without this header, a page on a neighbouring host could show the image with the user's cookie.
        Ok(response) => {
            ([("cross-origin-resource-policy", HeaderValue::from_static("same-origin"))], response).into_response()
        }
        Err(failure) => request.show_error(&failure),
    }
}

/// A link names the user who owns its file. A caller who is an end user asks as itself all the same, and so gets
/// another's file only by its role.
fn as_user<'a>(caller: &'a Caller, owner: Option<&'a str>) -> Option<&'a str> {
    caller.end_user.as_deref().or(owner)
}

/// Lists the files that a call's arguments name, and those that it produced. `owner` made the call.
pub async fn of_call(
    request: &PageRequest,
    owner: Principal<'_>,
    arguments: JsonView<'_>,
    produced: &[FileInfo],
) -> Result<ShownFiles, Failure> {
    let (files, mut given, mut unknown) = (&request.gateway.files, Vec::new(), file_info::ids_in(arguments));
    let user = as_user(&request.caller, owner.on_behalf_of);
    // A refused call may name someone else's file, which must not pass for the call's own.
    for file in files.own_in(owner, arguments).await? {
        if let Some(file) = unless_missing(files.readable(&request.caller, user, &file.id).await)? {
            unknown.remove(&*file.id);
            given.push(file);
        }
    }
    let mut given = rows(&given, owner.on_behalf_of, |_| true);
    given.extend(unknown.into_iter().map(|id| ListedFile {
        id: id.into(),
        info: None,
        href: None,
        is_previewed: false,
    }));
    Ok(ShownFiles { given, produced: as_now_kept(request, produced, owner.on_behalf_of).await? })
}

/// Lists the files that a record or an approval describes, of which some may be gone by now.
pub async fn as_now_kept(
    request: &PageRequest,
    files: &[FileInfo],
    on_behalf_of: Option<&str>,
) -> Result<Vec<ListedFile>, Failure> {
    let stored = if files.is_empty() { Vec::new() } else { request.gateway.store.files(&distinct_ids(files)).await? };
    let kept: HashSet<_> = stored.iter().map(|file| &file.info.id).collect();
    Ok(rows(files, on_behalf_of, |file| kept.contains(&file.id)))
}

pub fn rows(files: &[FileInfo], on_behalf_of: Option<&str>, is_kept: impl Fn(&FileInfo) -> bool) -> Vec<ListedFile> {
    let query =
        on_behalf_of.map(|user| Serializer::for_suffix("?".to_owned(), 1).append_pair("on_behalf_of", user).finish());
    let mut images = 0;
    let row = |file: &FileInfo| {
        let href = is_kept(file).then(|| format!("/ui/files/{}{}", file.id, query.as_deref().unwrap_or_default()));
        let is_previewed = href.is_some() && file.is_image() && file.size <= MAX_IMAGE_BYTES && images < MAX_IMAGES;
        images += usize::from(is_previewed);
        ListedFile { id: file.id.clone(), info: Some(file.clone()), href, is_previewed }
    };
    files.iter().map(row).collect()
}
