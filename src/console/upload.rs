//! Reads a "Try it" form that has file fields, which a browser sends as a multipart form.
//!
//! The file field of the parameter `NAME` is `file.NAME`. Its files are stored, and their ids take the place of what was
//! typed in `arg.NAME`. So the rest of the console sees only text, and the page that comes back still has the files.

use axum::{
    body::{Body, HttpBody},
    http::HeaderMap,
};

use super::{
    fields::FormFields,
    request::{self, MAX_FORM_FIELDS, PageRequest},
};
use crate::{
    envelope::{Code, Failure},
    files::{Destination, NewFile, TRANSFER_BYTES},
    http::upload::{self, Form, MAX_FORM_BYTES},
    memory::{ARGUMENT_COPIES, CALL_BYTES},
    skill::Skill,
    trust::{Mask, Role},
};

/// The end of each file waits in memory until the whole form has arrived.
const MAX_FILES: usize = 50;

/// Reads the form, and stores its files only once all of it has arrived. No file is read before the CSRF token, which
/// comes first in the console's own form. Its files come last, so `fields` has all that was typed even if one is refused.
pub async fn receive(
    request: &mut PageRequest,
    skill: &Skill,
    headers: &HeaderMap,
    body: &mut Body,
    fields: &mut FormFields,
) -> Result<(), Failure> {
    request::check_same_origin(headers)?;
    request.caller.require(Role::Agent)?;
    let (gateway, caller, length) = (&request.gateway, &request.caller, body.size_hint());
    let text_bytes = length.exact().unwrap_or(u64::MAX).min(MAX_FORM_BYTES) as usize;
    let call_bytes = CALL_BYTES + text_bytes * ARGUMENT_COPIES;
    let mut memory = gateway.memory.for_caller(&caller.name).hold(call_bytes + TRANSFER_BYTES).await?;

    let mut form = Form::new(body, headers, gateway.config.http.body_timeout)?;
    let (mut parameters, mut files) = (Vec::new(), Vec::<NewFile>::new());
    while let Some(part) = form.next_part().await? {
        let field = upload::unescape(part.name().unwrap_or_default());
        let Some(parameter) = field.strip_prefix("file.") else {
            if fields.0.len() == MAX_FORM_FIELDS {
                return Err(request::too_many_fields());
            }
            fields.add(&field, &String::from_utf8_lossy(&part.bytes().await.map_err(upload::unreadable)?));
            continue;
        };
        request.check_token(fields)?;
        // A browser sends a field in which no file was chosen as a file with no name.
        if part.file_name().is_none_or(str::is_empty) {
            continue;
        } else if skill.parameters.file_count(parameter).is_none() {
            return Err(Failure::invalid("The skill does not take a file in that field. Reload its page."));
        } else if files.len() == MAX_FILES {
            let message = format!("This form takes {MAX_FILES} files. Send more with `skillgate call`.");
            return Err(Failure::new(Code::TooLarge, message));
        }
        let so_far = files.iter().map(NewFile::size).sum();
        gateway.files.check_quota(&caller.project, upload::least_size(headers, length.lower()).max(so_far)).await?;
        files.push(form.read_file(part, None, gateway.files.spool(&caller.project)).await?);
        parameters.push(format!("arg.{parameter}"));
    }
    request.check_token(fields)?;

    let owner = caller.principal(caller.end_user.as_deref());
    let hold = gateway.files.usual_hold();
    let asked_at = crate::store::now();
    let to = Destination { owner, asked_at, invocation_id: None, skill: None, hold, mask: &Mask::default() };
    let stored = gateway.files.save(files, &to).await?;
    fields.0.retain(|(field, _)| !parameters.contains(field));
    for (field, file) in parameters.iter().zip(stored) {
        match fields.0.iter_mut().find(|(own, _)| own == field) {
            Some((_, ids)) => ids.extend([" ", &file.id]),
            None => fields.add(field, &file.id),
        }
    }
    memory.shrink_to(call_bytes);
    request.memory = Some(memory.into());
    Ok(())
}
