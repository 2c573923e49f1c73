"""What any engine does with a new token."""

from shear_lmeval.engine.request import Job


def accept(job: Job, token: int) -> bool:
    """Adds a generated token, which may finish the job. Returns whether it lifts the job's ban."""
    request = job.request
    job.tokens.append(token)
    if token in request.end_tokens:
        job.finish = "eos"
    elif request.stop and request.stop(job.tokens):
        job.finish = "stop"
    elif job.generated == request.max_tokens:
        job.finish = "length"
    if lifted := bool(job.ban and job.ban.until(job.tokens)):
        job.ban = None
    return lifted
