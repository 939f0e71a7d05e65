"""Sends one email over SMTP, to all of its recipients or to none."""

from __future__ import annotations

import re
import smtplib
import ssl
import unicodedata
from collections.abc import Mapping
from contextlib import closing, suppress
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate, parseaddr
from typing import Any

ADDRESS = re.compile(r"[\w%+'=-]+(?:\.[\w%+'=-]+)*@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+", re.ASCII)
PORTS = {"starttls": 587, "tls": 465, "none": 25}
LOOPBACK = ("localhost", "127.0.0.1", "::1")
REPLY_SECONDS = 20


class SendError(Exception):
    def __init__(self, code: str, message: str, *, may_have_run: bool = False) -> None:
        super().__init__(message)
        self.code, self.may_have_run = code, may_have_run


def run(params: Mapping[str, Any], context: Mapping[str, Any]) -> dict[str, object]:
    settings = context["settings"]
    try:
        sender = _sender(settings)
        to, cc = _addresses("to", params["to"]), _addresses("cc", params.get("cc", []))
        message = _compose(settings["sender"], to, cc, params["subject"], params["body"])
        # Whoever settles a call that is in doubt can look for this id in the mail server's log.
        message["Message-ID"] = message_id = f"<{context['invocation_id']}@{sender.partition('@')[2]}>"
        recipients = list(dict.fromkeys(to + cc))
        _send(message, sender, recipients, settings, context["secrets"]["SMTP_PASSWORD"])
    except SendError as error:
        return {"success": False, "code": error.code, "error": str(error), "may_have_run": error.may_have_run}
    return {"message_id": message_id, "recipients": recipients}


def _sender(settings: Mapping[str, Any]) -> str:
    sender = parseaddr(settings.get("sender", ""))[1]
    if not settings.get("smtp_host") or not ADDRESS.fullmatch(sender):
        raise _not_configured("set `smtp_host`, and an address as `sender`")
    return sender


def _not_configured(remedy: str) -> SendError:
    return SendError("not_configured", f"Nothing was sent. The operator must {remedy} in this skill's `settings`.")


def _addresses(name: str, texts: list[str]) -> list[str]:
    addresses = [text.strip(" ") for text in texts]
    for address in addresses:
        if not ADDRESS.fullmatch(address):
            raise SendError(
                "invalid_address",
                f"Nothing was sent: {address!r} in `{name}` is not one bare ASCII address. "
                "Send each like orders@example.com, with no name or line break.",
            )
    return addresses


def _compose(sender: str, to: list[str], cc: list[str], subject: str, body: str) -> EmailMessage:
    # The email package decodes =?...?= in a header, which would hide the real text from an approver.
    if re.search(r"=\?.*\?=", subject) or any(unicodedata.category(char) in ("Cc", "Zl", "Zp") for char in subject):
        raise SendError(
            "invalid_subject",
            "Nothing was sent: `subject` has a line break, control character or MIME encoding. Send one plain line.",
        )
    message = EmailMessage(SMTP)
    message["From"] = sender
    message["To"] = ", ".join(to)
    if cc:
        message["Cc"] = ", ".join(cc)
    message["Subject"] = subject
    message["Date"] = formatdate(usegmt=True)
    message.set_content(body, cte="quoted-printable")
    return message


def _send(
    message: EmailMessage, sender: str, recipients: list[str], settings: Mapping[str, Any], password: str
) -> None:
    host, security = settings["smtp_host"], settings.get("smtp_security", "starttls")
    if security not in PORTS or (security == "none" and host not in LOOPBACK):
        raise _not_configured("set `smtp_security` to starttls or tls (none is for a relay on loopback)")
    port = int(settings.get("smtp_port", PORTS[security]))
    tls = None if security == "none" else ssl.create_default_context(cadata=settings.get("smtp_ca"))
    # Left to itself, smtplib asks DNS for this machine's name.
    name = sender.partition("@")[2]

    try:
        with closing(
            smtplib.SMTP_SSL(host, port, name, timeout=REPLY_SECONDS, context=tls)
            if security == "tls"
            else smtplib.SMTP(host, port, name, timeout=REPLY_SECONDS)
        ) as smtp:
            if security == "starttls":
                smtp.starttls(context=tls)
            smtp.login(settings.get("smtp_user", sender), password)
            # `sendmail` would go on after a refused recipient, and so send something other than what was approved.
            _expect(smtp.mail(sender), f"the sender {sender}")
            for recipient in recipients:
                _expect(smtp.rcpt(recipient), f"the recipient {recipient}")
            _hand_over(smtp, message)
    except smtplib.SMTPAuthenticationError:
        raise SendError(
            "login_failed", "Nothing was sent: the login failed. The operator must check `smtp_user` and SMTP_PASSWORD."
        ) from None
    except OSError as error:
        raise SendError("smtp_failed", f"Nothing was sent: {host}:{port} failed ({error}). Try again later.") from None


def _hand_over(smtp: smtplib.SMTP, message: EmailMessage) -> None:
    try:
        reply = smtp.data(message.as_bytes())
    except smtplib.SMTPDataError as error:
        reply = error.smtp_code, b"DATA was refused"
    except OSError:
        raise SendError(
            "may_have_sent",
            "The connection broke before the mail server confirmed, so the email may have been sent. "
            f"The operator can look for {message['Message-ID']} in the server's log.",
            may_have_run=True,
        ) from None
    _expect(reply, "the message")
    # The server has the message, so a failed goodbye changes nothing.
    with suppress(OSError):
        smtp.quit()


def _expect(reply: tuple[int, bytes], subject: str) -> None:
    code, text = reply
    if code // 100 != 2:
        advice = "Try again later." if code // 100 == 4 else "Correct it before sending again."
        reason = f"{code} {text.decode(errors='replace')}"
        raise SendError("refused", f"Nothing was sent: the mail server refused {subject} ({reason}). {advice}")
