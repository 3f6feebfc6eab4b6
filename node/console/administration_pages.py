"""The administrator's programme page."""

from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Query, Response

from node.console.access import CSRF, AdminSessionContext, FormText, RowId
from node.console.rendering import MAX_ROWS, create_redirect, render_page
from node.reading import cancer_counts, device_qualification, programme, workflow

router = APIRouter(include_in_schema=False)


@router.get("/programme")
def show_programme(context: AdminSessionContext, weeks: Annotated[int, Query(ge=1, le=104)] = 12) -> Response:
    with context.database.begin_read() as db:
        unit_metrics = programme.compute_unit_metrics(db, weeks)
        recent_calibrations = device_qualification.list_calibrations(db, MAX_ROWS)
        cancers_by_unit = cancer_counts.count_cancers_by_unit(db)
        cancers_by_reader = cancer_counts.count_cancers_by_reader(db, context.config.reading)
    total = sum((metrics.total for metrics in unit_metrics), programme.Counts())
    return render_page(
        context,
        "programme",
        unit_metrics=unit_metrics,
        total=total,
        weeks=weeks,
        calibrations=recent_calibrations,
        cancers_by_unit=cancers_by_unit,
        cancers_by_reader=cancers_by_reader,
    )


@router.post("/units/{unit_id}", dependencies=[CSRF])
def set_unit_suspension(
    context: AdminSessionContext, unit_id: RowId, suspend: Annotated[bool, Form()], seen: FormText = ""
) -> Response:
    with context.database.begin_write() as db:
        if (unit := device_qualification.find_unit(db, unit_id)) is None:
            raise HTTPException(404, "There is no such modality.")
        if seen != str(unit.suspended_at or ""):
            raise HTTPException(
                409, "This modality was suspended or resumed after the page was loaded. Nothing changed."
            )
        if suspend:
            workflow.suspend_unit(db, context.config, unit_id, context.user.name, "an administrator suspended it")
        else:
            device_qualification.set_suspended(db, unit_id, context.user.name, None)
    return create_redirect(f"/programme?done={'suspended' if suspend else 'resumed'}")
