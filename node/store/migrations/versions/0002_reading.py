"""Reads, workflows, calibrations, the audit trail and logins."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "calibrations",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("manufacturer", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("software_version", sa.Text(), nullable=False),
        sa.Column("image_type", sa.Text(), nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("threshold", sa.Float(), nullable=False),
        sa.Column("band_edges", sa.JSON(), nullable=False),
        sa.Column("policies", sa.JSON(), nullable=False),
        sa.Column("baseline", sa.JSON(), nullable=False),
        sa.Column("figures", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_calibrations"),
    )
    op.create_table(
        "users",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("name_key", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("password_hash", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_users"),
        sa.UniqueConstraint("name_key", name="uq_users_name_key"),
    )
    op.create_table(
        "audit",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("at", sa.Float(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("exam_id", sa.Integer()),
        sa.Column("detail", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["exam_id"], ["exams.id"], name="fk_audit_exam_id"),
        sa.PrimaryKeyConstraint("id", name="pk_audit"),
    )
    op.create_index("ix_audit_event", "audit", ["event"])
    op.create_index("ix_audit_exam_id", "audit", ["exam_id"])
    op.create_table(
        "credentials",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("used_at", sa.Float(), nullable=False),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_credentials_user_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("digest", name="pk_credentials"),
    )
    op.create_index("ix_credentials_user_id", "credentials", ["user_id"])
    op.create_table(
        "notices",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("exam_id", sa.Integer(), nullable=False),
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("retry_at", sa.Float(), server_default="0", nullable=False),
        sa.ForeignKeyConstraint(["exam_id"], ["exams.id"], name="fk_notices_exam_id"),
        sa.PrimaryKeyConstraint("id", name="pk_notices"),
    )
    op.create_index("ix_notices_exam_id", "notices", ["exam_id"])
    op.create_index("ix_notices_state", "notices", ["state"])
    op.create_table(
        "reads",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("exam_id", sa.Integer()),
        sa.Column("study_uid", sa.Text(), nullable=False),
        sa.Column("accession_key", sa.Text(), nullable=False),
        sa.Column("patient_ids", sa.JSON(), nullable=False),
        sa.Column("reader", sa.Text(), nullable=False),
        sa.Column("reader_name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("opinion", sa.Text(), nullable=False),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("message", sa.Text()),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("withdrawn_at", sa.Float()),
        sa.ForeignKeyConstraint(["exam_id"], ["exams.id"], name="fk_reads_exam_id"),
        sa.PrimaryKeyConstraint("id", name="pk_reads"),
    )
    op.create_index("ix_reads_early_accession", "reads", ["accession_key"], sqlite_where=sa.text("exam_id IS NULL"))
    op.create_index("ix_reads_early_study", "reads", ["study_uid"], sqlite_where=sa.text("exam_id IS NULL"))
    op.create_index("ix_reads_exam_id", "reads", ["exam_id"])
    op.create_index("ix_reads_message", "reads", ["message"], sqlite_where=sa.text("message IS NOT NULL"))
    op.create_table(
        "units",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("manufacturer", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("software_version", sa.Text(), nullable=False),
        sa.Column("image_type", sa.Text(), nullable=False),
        sa.Column("serial_number", sa.Text(), nullable=False),
        sa.Column("last_exam_at", sa.Float(), nullable=False),
        sa.Column("calibration_id", sa.Integer()),
        sa.Column("watched_exams", sa.Integer(), server_default="0", nullable=False),
        sa.Column("evidence", sa.JSON(), server_default="{}", nullable=False),
        sa.Column("suspended_at", sa.Float()),
        sa.Column("suspended_why", sa.Text()),
        sa.ForeignKeyConstraint(["calibration_id"], ["calibrations.id"], name="fk_units_calibration_id"),
        sa.PrimaryKeyConstraint("id", name="pk_units"),
        sa.UniqueConstraint(
            "manufacturer", "model", "software_version", "image_type", "serial_number", name="uq_units_device"
        ),
    )
    op.create_table(
        "workflows",
        sa.Column("exam_id", sa.Integer(), nullable=False),
        sa.Column("opened_at", sa.Float(), nullable=False),
        sa.Column("policy", sa.Text(), nullable=False),
        sa.Column("accession_key", sa.Text(), nullable=False),
        sa.Column("patient_key", sa.Text(), nullable=False),
        sa.Column("name_key", sa.Text(), nullable=False),
        sa.Column("decision", sa.Text()),
        sa.Column("vote", sa.Text(), nullable=False),
        sa.Column("why_no_vote", sa.Text()),
        sa.Column("result_due_at", sa.Float()),
        sa.Column("unit_id", sa.Integer()),
        sa.Column("calibration_id", sa.Integer()),
        sa.Column("late_step", sa.Text()),
        sa.Column("late_read_id", sa.Integer()),
        sa.Column("next_step", sa.Text()),
        sa.Column("waits_for_node", sa.Boolean(), server_default="0", nullable=False),
        sa.Column("blind", sa.Boolean(), server_default="1", nullable=False),
        sa.Column("released", sa.Boolean(), server_default="0", nullable=False),
        sa.Column("finished", sa.Boolean(), server_default="0", nullable=False),
        sa.Column("readers", sa.Integer(), server_default="0", nullable=False),
        sa.Column("read_by", sa.Text(), server_default="", nullable=False),
        sa.Column("first_opinion", sa.Text()),
        sa.Column("had_consensus", sa.Boolean(), server_default="0", nullable=False),
        sa.Column("announced_step", sa.Text()),
        sa.Column("changed_at", sa.Float(), nullable=False),
        sa.Column("waiting_since", sa.Float(), nullable=False),
        sa.Column("overdue", sa.Boolean(), server_default="0", nullable=False),
        sa.ForeignKeyConstraint(["calibration_id"], ["calibrations.id"], name="fk_workflows_calibration_id"),
        sa.ForeignKeyConstraint(["exam_id"], ["exams.id"], name="fk_workflows_exam_id"),
        sa.ForeignKeyConstraint(["unit_id"], ["units.id"], name="fk_workflows_unit_id"),
        sa.PrimaryKeyConstraint("exam_id", name="pk_workflows"),
    )
    op.create_index("ix_workflows_accession_key", "workflows", ["accession_key"])
    op.create_index("ix_workflows_changed_at", "workflows", ["changed_at"])
    op.create_index("ix_workflows_name_key", "workflows", ["name_key"])
    op.create_index("ix_workflows_opened_at", "workflows", ["opened_at"])
    op.create_index("ix_workflows_overdue", "workflows", ["finished", "overdue", "waiting_since"])
    op.create_index("ix_workflows_patient_key", "workflows", ["patient_key"])
    op.create_index(
        "ix_workflows_result_due", "workflows", ["result_due_at"], sqlite_where=sa.text("result_due_at IS NOT NULL")
    )
    op.create_index("ix_workflows_step", "workflows", ["next_step", "waiting_since"])
    op.create_index(
        "ix_workflows_to_read",
        "workflows",
        ["waiting_since"],
        sqlite_where=sa.text("+next_step IN ('first_read', 'second_read') AND NOT waits_for_node"),
    )
    for change in ("update", "delete"):
        op.execute(
            f"CREATE TRIGGER audit_refuses_{change} BEFORE {change} ON audit "
            "BEGIN SELECT RAISE(ABORT, 'the audit trail is append-only'); END"
        )
