/* Rounds the caller's K and V into pages of integers. */
#pragma once

#include "attention/path.h"

page_format rounded_format(const attention_job *job, const sequence_plan *plan);
extern const page_packer rounding_packer;
